# Instance segmentation and 6D poses in piles, from depth alone, with DANN on unlabelled depth images.
# The dataset comes from `render -c configs/piles.yaml`. For colour too: --data.inputs rgbd
trainer:
  default_root_dir: runs/bin_picking
data:
  inputs: depth
model:
  methods+:
    - class_path: perception.adapt.DANN
