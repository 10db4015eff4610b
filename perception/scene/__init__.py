"""What to draw: randomized scenes as plain values, which any render back end can take."""
