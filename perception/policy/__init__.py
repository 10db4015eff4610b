"""Trains a control policy with rsl_rl: DAgger from an expert, PPO, and a last stage with the encoder in the loop."""
