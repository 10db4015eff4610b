"""The data module, batches and augmentation."""
