format_version: 1
encoder: run/encoder.onnx
dataset: run/synthetic
camera: run/stand_in/camera.json
out: run/policy
seed: 0
iterations: 100
sight_frames: 10
task: {name: reach, seconds: 2.4, control_hz: 20.0, camera_hz: 1.25, max_joint_speed: 2.5,
  start_spread: 0.25, clearance: 0.02, tolerance: 0.03}
ppo:
  arms: 256
  steps_per_iteration: 16
  hidden: [64, 64]
  learning_rate: 0.001
  discount: 0.9
  entropy: 0.002
cell:
  robot: null
  tool: null
  gripper: null
  home: {}
  actuators: {}
  control_hz: null
  mount:
    link: null
    position: null
    looks_at: null
    up: [0.0, 0.0, 1.0]
  imu: false
  table_height: 0.0
  uses_table: false
  region: null
  part_mass: null
  friction: 0.8
randomization:
  mode: none
  ranges:
    link_mass: [0.85, 1.15]
    link_inertia: [0.8, 1.25]
    link_centre: [0.0, 0.003]
    part_mass: [0.5, 2.0]
    part_size: [0.95, 1.05]
    contact_friction: [0.6, 1.3]
    gain: [0.7, 1.3]
    damping: [0.7, 1.4]
    armature: [0.8, 1.25]
    joint_friction: [0.5, 2.0]
    strength: [0.75, 1.1]
    derating: [0.0, 0.2]
    deadband: [0.0, 0.002]
    backlash: [0.0, 0.005]
    action_delay: [0.0, 0.08]
    action_jitter: [0.0, 0.005]
    joint_delay: [0.0, 0.01]
    joint_jitter: [0.0, 0.003]
    joint_noise: [0.0, 0.001]
    joint_resolution: [0.0, 0.0016]
    camera_delay: [0.0, 0.1]
    camera_jitter: [0.0, 0.03]
    dropped_frames: [0.0, 0.1]
    hand_eye_shift: [0.0, 0.003]
    hand_eye_turn: [0.0, 0.005]
    push: [0.0, 0.2]
    imu_noise: [0.0, 0.01]
    imu_drift: [0.0, 0.01]
  trials: 20
  widen_at: 0.8
  narrow_at: 0.5
memory: none
distil: {teacher: none, iterations: 150, teacher_iterations: 200}
in_loop: {encoder: none, iterations: 10, episodes: 8, checkpoint: null}
start_from: null
physics: auto
