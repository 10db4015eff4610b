"""Moves an arm: the policy, excitation signals and calibration poses."""
