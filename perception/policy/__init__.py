"""Policy training on rsl_rl."""
