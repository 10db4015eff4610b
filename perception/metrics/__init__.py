"""Distances and pose errors, on arrays."""
