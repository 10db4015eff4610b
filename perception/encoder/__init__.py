"""The network, its training targets and augmentation."""
