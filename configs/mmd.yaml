# Multi-kernel MMD alignment to the photos, on top of the defaults.
trainer:
  default_root_dir: runs/mmd
model:
  methods+:
    - class_path: perception.adapt.MMD
