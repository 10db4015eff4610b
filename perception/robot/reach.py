"""The reach task: bring the tool to a point just above the part."""

from dataclasses import dataclass

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part


@dataclass(frozen=True)
class Reach:
    clearance: float = 0.02
    """Metres between the goal and a ball of the part's diameter."""
    tolerance: float = 0.03
    """An episode succeeds if it ends with the tool this close to the goal, metres."""
    seconds: float = 2.4
    control_hz: float = 20.0
    camera_hz: float = 1.25
    max_joint_speed: float = 2.5
    """Radians a second by which a target may lead its joint."""
    start_spread: float = 0.25
    """Radians from home within which each joint starts."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "clearance", "tolerance", "start_spread")
        check_bounds(self, 0.1, 100, "seconds", "max_joint_speed")
        check_bounds(self, 10, 100, "control_hz")
        check_bounds(self, 0.25, self.control_hz, "camera_hz")

    @property
    def steps(self) -> int:
        return round(self.seconds * self.control_hz)

    @property
    def steps_per_frame(self) -> int:
        return round(self.control_hz / self.camera_hz)

    def goal_offset(self, part: Part) -> np.ndarray:
        """(3,) from the part's centre to the goal, in the base frame. It is clear of the part however that lies."""
        return np.array([0, 0, part.diameter / 2 + self.clearance])

    def rewards(self, distance: np.ndarray, joint_speeds: np.ndarray) -> dict[str, np.ndarray]:
        """Named terms (N,), from the distance to the goal (N,) and the joint speeds (N, J)."""
        return {
            "approach": -2 * distance,
            "near": 1 - np.tanh(distance / 0.1),
            "arrived": 1 - np.tanh(distance / 0.02),
            "calm": -0.02 * np.square(joint_speeds).sum(axis=1),
        }
