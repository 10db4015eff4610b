# Trains a policy that reaches for the part from camera frames: sim2real policy -c configs/reach_pixels.yaml
# The dataset is from `sim2real render --observation pixels --task reach`, and gives the arm and the workcell.
observation: pixels
encoder: runs/dann/best.ckpt
dataset: datasets/synthetic
out: runs/reach_pixels
task:
  name: reach
