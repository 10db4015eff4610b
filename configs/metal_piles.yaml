# For `render`: piles of bare metal parts, seen from above. Train on them in colour, with photos.yaml.
scene:
  part: {instances: [3, 12], absent_prob: 0.06, metal_prob: 0.7}
  bin: {prob: 1}
  view: {crop_prob: 0.55, elevation_deg: [55, 90], roll_deg: [-180, 180], distance: [2, 10]}
  clutter: {occlusion_prob: 0.3}
