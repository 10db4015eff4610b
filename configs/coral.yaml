# Deep CORAL: aligns the covariances of rendered and real features, on top of the defaults.
trainer:
  default_root_dir: runs/coral
model:
  methods+:
    - class_path: perception.adapt.CORAL
