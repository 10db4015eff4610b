# A workcell with an SO-101 arm: sim2real run --task lift --workcell configs/so101_cell.yaml ...
# Lengths are in metres, in the arm's base frame. Any key may be left out.
robot: so101/so101_new_calib.xml  # Simulation/SO101 of github.com/TheRobotStudio/SO-ARM100, with its assets folder.
tool: gripperframe
gripper: gripper
control_hz: 20
mount:
  position: [0.42, 0.10, 0.22]
  looks_at: [0.22, 0.0, 0.01]
table_height: 0.0
region: [[0.18, 0.26], [-0.05, 0.05]]
part_mass: 0.015
