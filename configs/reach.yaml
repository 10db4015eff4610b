# Trains a policy that reaches for the part: sim2real policy -c configs/reach.yaml
# Add --print-config to see every key.
encoder: runs/dann/encoder.onnx
out: runs/reach
