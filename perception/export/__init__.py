"""From checkpoints to checked ONNX files."""
