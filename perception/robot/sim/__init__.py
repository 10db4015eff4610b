"""Batched physics, the servo model and dynamics randomization."""
