"""How actions between -1 and 1 become joint targets. `policy.interface` does the same in torch, for export."""

from typing import Literal

ActionMode = Literal["relative", "integrated"]
"""A `relative` action is a step from the measured position, and an `integrated` one a step from the last target.

A position servo settles short of its target under load. Relative steps add that sag up, so that the arm sinks.
"""

MAX_LEAD = 0.25
"""Radians by which an integrated target may be from its joint. It is below the safety filter's `step`."""
