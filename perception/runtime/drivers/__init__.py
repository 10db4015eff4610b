"""Arms and cameras."""
