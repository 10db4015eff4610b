"""Fits the domain randomization ranges to unlabelled photos."""
