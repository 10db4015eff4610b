"""Drivers for arms and cameras."""
