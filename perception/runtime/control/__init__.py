"""The policy runner and its safety filter."""
