format_version: 1
real: null
camera: null
minutes: 13.0
task: reach
counts: {frames: 40, steps: 3500, photos: 8, policy_iterations: 100, episodes: 6}
render:
  mesh: null
  more_meshes: []
  robot: null
  camera: null
  units: null
  up: null
  object_id: null
  symmetry: auto
  seed: 0
  looks: 1
  shard_size: 32
  scene:
    view:
      size: 64
      look_share: 0.7
      look_span: [0.75, 1.1]
      look_shift: 0.1
      find_span: [0.18, 0.7]
      find_shift: 0.4
      distance: [2.0, 14.0]
      elevation_deg: [30.0, 65.0]
      azimuth_deg: [-180.0, 180.0]
      roll_deg: [-25.0, 25.0]
      aspect: [0.99, 1.01]
      principal_shift: 0.05
    part:
      upright: 0.5
      resting: 0.4
      any: 0.1
      tilt_deg: [0.0, 8.0]
      absent_share: 0.02
      tint: [0.85, 1.15]
      repaint_share: 0.0
      instances: [1, 1]
      spacing: [1.0, 2.0]
    clutter:
      distractors: [2, 9]
      size: [0.06, 0.4]
      spread: 2.2
      occluded_share: 0.55
      occluders: [1, 2]
      occluder_size: [0.05, 0.3]
      occluder_offset: [0.15, 0.55]
    lights:
      count: [1, 3]
      intensity: [0.3, 1.3]
      ambient: [0.25, 0.85]
      elevation_deg: [15.0, 90.0]
      tint: [0.85, 1.15]
      shadow_share: 0.7
    materials:
      texture_folder: null
      texture_count: 24
      textured_share: 0.55
      background_textured_share: 0.9
      background_tile: [1.0, 6.0]
      saturation: [0.0, 1.0]
      brightness: [0.05, 1.0]
      specular: [0.0, 0.5]
      shininess: [0.05, 0.8]
    bin:
      share: 0.0
      width: [1.6, 2.6]
      depth: [0.4, 1.0]
      views: 8
    robot:
      share: 0.5
      height: [0.0, 1.2]
      offset: [0.0, 1.0]
  replicator: {subframes: 16, light_gain: 1.0, path_tracing: false, dome_folder: null}
fit:
  data:
    photos:
      surveys: [0.7]
      trusted_confidence: 0.2
    batch_size: 16
    real_batch_size: 2
  model:
    network: {backbone: test_resnet, pretrained: false, width: 32, points: 256}
    learning_rate: 0.01
    methods:
    - class_path: perception.adapt.DANN
      init_args: {hidden: 16, weight: 0.02}
policy:
  sight_frames: 10
  ppo:
    arms: 256
    hidden: [64, 64]
