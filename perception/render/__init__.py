"""Turns sampled scenes into labelled frames and sharded datasets.

`registry` names the back ends, `backends` holds them, and `job` renders a dataset with one.
"""
