"""Vectorized environments, their sensors and their layout."""
