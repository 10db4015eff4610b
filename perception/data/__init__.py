"""The data module, batches and augmentation. Adaptation methods reach the batches only through `hooks.py`."""
