# Self-training on pseudo-labels: the mesh is rendered at the teacher's poses in the photos.
# It is on by default. This file turns it on again after bare.yaml.
trainer:
  default_root_dir: runs/self_training
data:
  photos: {pseudo_label_prob: 0.25}
