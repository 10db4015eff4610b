"""The simulated robot: its model, physics, vectorized environments, tasks and system identification."""
