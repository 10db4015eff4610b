# Turns off cut-paste augmentation and pseudo-labelling, so that a method listed after it is tried alone:
# lightning fit -c configs/bare.yaml -c configs/dann.yaml
data:
  photos:
    background_prob: 0
    occluder_prob: 0
    hard_negative_prob: 0
    pseudo_label_prob: 0
    unseen_view_prob: 1
    learned_texture_prob: 0
