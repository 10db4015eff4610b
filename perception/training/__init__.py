"""The Lightning module, its callbacks, model selection, and `fit`."""
