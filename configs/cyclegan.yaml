# Renders translated into the photos' look, on top of the defaults.
trainer:
  default_root_dir: runs/cyclegan
model:
  methods+:
    - class_path: perception.adapt.CycleGAN
