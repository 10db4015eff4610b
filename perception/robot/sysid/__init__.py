"""Fits the actuator model to joint logs."""
