"""Runs exported models on images and in simulation, and scores them."""
