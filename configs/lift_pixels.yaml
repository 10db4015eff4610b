# Trains a policy that lifts the part from camera frames: sim2real policy -c configs/lift_pixels.yaml
# The dataset is from `sim2real render --observation pixels --task lift`, and gives the arm and the workcell.
observation: pixels
encoder: runs/dann/best.ckpt
dataset: datasets/synthetic
out: runs/lift_pixels
task:
  name: lift
