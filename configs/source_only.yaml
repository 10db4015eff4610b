# Domain randomization alone: no real pixel reaches training. The baseline for every other training config.
trainer:
  default_root_dir: runs/source_only
data:
  real: null
