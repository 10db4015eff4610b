# For `render`: piles in a bin, seen from above. Train on them with bin_picking.yaml.
scene:
  part: {instances: [4, 18], absent_prob: 0.06}
  bin: {prob: 1}
  view: {crop_prob: 0.55, elevation_deg: [55, 90], roll_deg: [-180, 180], distance: [4, 12]}
  clutter: {occlusion_prob: 0.1}
