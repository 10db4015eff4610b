# Aligns rendered and real features by multi-kernel maximum mean discrepancy (MMD), on top of the defaults.
trainer:
  default_root_dir: runs/mmd
model:
  methods+:
    - class_path: perception.adapt.MMD
