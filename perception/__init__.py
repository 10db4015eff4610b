"""Visual sim-to-real: from a mesh and unlabelled photos to ONNX models."""

__version__ = "0.1.0"
