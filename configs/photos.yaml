# Photos as backgrounds, as occluders and with the encoder's own labels, and no feature alignment.
# These are the defaults, and what `sim2real run` trains.
trainer:
  default_root_dir: runs/photos
