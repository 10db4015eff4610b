# Meta-learns, from renders alone, weights that a few labelled real images can adapt. Add --model.start_from, and then
# fine-tune the result with few_labels.yaml.
trainer:
  default_root_dir: runs/maml
  max_steps: 300
model:
  methods+:
    - class_path: perception.adapt.MAML
data:
  real: null
