# Trains a policy that lifts the part: sim2real policy -c configs/lift.yaml [--robot arm.xml | --workcell workcell.yaml]
# Add --print-config to see every key.
encoder: runs/dann/encoder.onnx
out: runs/lift
task:
  name: lift
