# Image-to-image translation: a CycleGAN makes the renders look like the photos, on top of the defaults.
trainer:
  default_root_dir: runs/cyclegan
model:
  methods+:
    - class_path: perception.adapt.CycleGAN
