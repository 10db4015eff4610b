# Labels the arm in a LeRobot dataset's frames by its joint readings, and fits a fixed camera's pose, on top of the
# defaults. It is for visuomotor encoders. Give the dataset as --data.real.
trainer:
  default_root_dir: runs/kinematics
model:
  methods+:
    - class_path: perception.calibrate.kinematics.Kinematics
