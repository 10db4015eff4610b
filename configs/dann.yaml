# Domain-adversarial training (DANN) on the unlabelled photos, on top of the defaults.
# Methods combine: lightning fit -c configs/dann.yaml -c configs/mmd.yaml
trainer:
  default_root_dir: runs/dann
model:
  methods+:
    - class_path: perception.adapt.DANN
