# Adversarial training by projected gradient descent (PGD) on the pixels, on top of the defaults.
trainer:
  default_root_dir: runs/pgd
model:
  methods+:
    - class_path: perception.adapt.PGD
