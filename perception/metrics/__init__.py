"""Pose errors, distances between feature distributions, and sim-to-real transfer scores, all on arrays."""
