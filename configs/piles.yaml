# For `render`: piles in a bin, seen from above. Train on them with bin_picking.yaml.
scene:
  part: {instances: [4, 18], absent_share: 0.06}
  bin: {share: 1}
  view: {look_share: 0.55, elevation_deg: [55, 90], roll_deg: [-180, 180], distance: [4, 12]}
  clutter: {occluded_share: 0.1}
