# Patches of the photos as backgrounds, occluders and decoys. On by default; this adds them back after bare.yaml.
trainer:
  default_root_dir: runs/patches
data:
  photos: {background_share: 0.6, occluder_share: 0.5, decoy_share: 0.08}
