"""Fits the randomization ranges to unlabelled photos."""
