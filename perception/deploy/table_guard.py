"""Checks every link of the arm against the table, along the motions that `deploy` plans itself."""

from dataclasses import dataclass

import numpy as np

from perception.errors import require
from perception.geometry.link_hulls import LinkHulls

_CLEARANCE = 0.02  # Metres.
_TOLERANCE = 0.01  # Metres. Links are not exactly where the model has them.
_SAMPLE_SPACING = 0.02  # Radians, or metres for a slide.


@dataclass(frozen=True)
class TableGuard:
    links: LinkHulls
    table_height: float
    """Metres along the base's z axis."""

    def lowest_link(self, path: np.ndarray, returning: bool = False) -> str | None:
        """The name of the link that comes too near the table along the joint `path` (T, J), if one does.

        A link may stay as low as it starts, and go as low as it ends if that is above the table. When the arm is
        `returning` to where it has been, any end is known to be safe.
        """
        clearances = self.links.clearances(path, self.table_height).clip(max=_CLEARANCE)
        at_end = clearances[-1] if returning else clearances[-1].clip(min=0)
        shortfalls = np.minimum(clearances[0], at_end) - _TOLERANCE - clearances.min(axis=0)
        return self.links.names[int(shortfalls.argmax())] if shortfalls.max() > 0 else None

    def require_clear(self, path: np.ndarray, motion: str, fix: str, returning: bool = False) -> None:
        link = self.lowest_link(path, returning)
        require(link is None, f"{motion}, {link} would pass through the table. {fix}")

    def require_above(self, poses: np.ndarray, subject: str, fix: str) -> None:
        """Refuses joint `poses` (N, J) of which one has a link in the table, wherever the arm is now."""
        clearances = self.links.clearances(poses, self.table_height).min(axis=0)
        lowest = int(clearances.argmin())
        require(
            clearances[lowest] > -_TOLERANCE,
            f"{subject} has {self.links.names[lowest]} {-clearances[lowest] * 100:.0f} cm under the table. {fix}",
        )


def straight_path(start: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Close points (T, J) on the line in joint space from `start` to `goal` (J,), with both ends."""
    return np.linspace(start, goal, 2 + int(np.abs(goal - start).max() / _SAMPLE_SPACING))
