"""The pose encoder: its network, its training targets and losses, and its forward pass on raw frames."""
