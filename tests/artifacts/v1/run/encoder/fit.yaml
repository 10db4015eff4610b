format_version: 1
seed_everything: 0
data:
  seed: 0
  photos:
    surveys: [0.7]
    trusted_confidence: 0.2
    most: 8
  batch_size: 16
  real_batch_size: 2
  synthetic: run/synthetic
  real: run/stand_in/unlabelled
  camera: run/stand_in/camera.json
model:
  network: {backbone: test_resnet, pretrained: false, width: 32, points: 256}
  learning_rate: 0.01
  methods:
  - class_path: perception.adapt.DANN
    init_args: {hidden: 16, weight: 0.02}
trainer: {max_steps: 3500, default_root_dir: run/encoder}
