# Also trains on a BOP scene of labelled real frames, which fill more of each batch as training goes on.
# To fine-tune an encoder, add --model.start_from runs/photos/best.ckpt and a few hundred --trainer.max_steps.
trainer:
  default_root_dir: runs/few_labels
data:
  labelled: datasets/labelled
