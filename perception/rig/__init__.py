"""Calibrating a camera and an arm with a printed board, and gathering photos."""
