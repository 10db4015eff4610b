"""How to draw it: back ends and sharded jobs."""
