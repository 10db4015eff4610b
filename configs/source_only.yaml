# Renders alone: no real pixel reaches training. The control for every other config.
trainer:
  default_root_dir: runs/source_only
data:
  real: null
