"""Runs models on data and tasks, and reports on them."""
