# Photos with labels redrawn from the teacher's poses. On by default; this adds them back after bare.yaml.
trainer:
  default_root_dir: runs/self_training
data:
  photos: {pseudo_label_prob: 0.25}
