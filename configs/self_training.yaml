# Photos with labels redrawn from the teacher's poses. On by default; this adds them back after bare.yaml.
trainer:
  default_root_dir: runs/self_training
data:
  photos: {self_labelled_share: 0.25}
