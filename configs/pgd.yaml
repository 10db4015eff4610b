# Adversarial pixel attacks on the training images, on top of the defaults.
trainer:
  default_root_dir: runs/pgd
model:
  methods+:
    - class_path: perception.adapt.PGD
