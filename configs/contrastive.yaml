# Contrastive learning (InfoNCE) between two appearances of each scene, on top of the defaults.
# Best on a dataset rendered with --set appearances=2.
trainer:
  default_root_dir: runs/contrastive
model:
  methods+:
    - class_path: perception.adapt.Contrastive
