"""The arm, its cell and the batched environment."""
