"""Everything that moves an arm: running a policy, playing excitation signals, and posing for hand-eye calibration."""
