"""The stages in order, within a time budget, resumable."""
