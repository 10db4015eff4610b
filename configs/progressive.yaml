# Freezes the pose encoder of model.start_from, and trains a small second column on a few labelled real frames.
trainer:
  default_root_dir: runs/progressive
  max_steps: 150
model:
  start_from: runs/photos/best.ckpt
  methods+:
    - class_path: perception.adapt.Progressive
data:
  real: null
  labelled: datasets/labelled
  photos:
    labelled_prob: [1, 1]
