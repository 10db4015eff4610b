# Cut-paste augmentation and pseudo-labelling from the unlabelled photos, with no feature alignment.
# These are the defaults, and what `sim2real run` trains.
trainer:
  default_root_dir: runs/photos
