# Takes the photos out of the labelled images, so that a method listed after it is tried alone:
# lightning fit -c configs/bare.yaml -c configs/dann.yaml
data:
  photos:
    background_share: 0
    occluder_share: 0
    decoy_share: 0
    self_labelled_share: 0
    unseen_views: 1
    learnt_look_share: 0
