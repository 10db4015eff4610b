"""Presents results: the schema of metrics.json, text for the terminal, and report.html."""
