# For `render` and `preview`: a part that always stands as modelled, with the mesh's z axis up.
# Narrower randomization ranges are learned sooner. Add --print-config to see every range.
scene:
  part: {upright: 1, resting: 0, any: 0}
