"""Exports checkpoints as ONNX files, and checks each file against its checkpoint."""
