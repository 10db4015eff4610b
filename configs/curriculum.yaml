# A curriculum: starts with mild augmentation and little occlusion, and reaches the full ranges at 40% of training.
trainer:
  default_root_dir: runs/curriculum
data:
  curriculum: 0.4
