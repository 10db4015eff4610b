# Cut-paste augmentation: patches of the photos as backgrounds, occluders and hard negatives.
# It is on by default. This file turns it on again after bare.yaml.
trainer:
  default_root_dir: runs/patches
data:
  photos: {background_prob: 0.6, occluder_prob: 0.5, hard_negative_prob: 0.08}
