"""Bring the tool to a point just above the part."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks import Task

if TYPE_CHECKING:
    from perception.robot.envs.environment import Environment


@dataclass(frozen=True)
class Reach(Task):
    clearance: float = 0.02
    """Metres between the goal and a ball of the part's diameter."""
    tolerance: float = 0.03
    """An episode succeeds if it ends with the tool this close to the goal, metres."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 0, 1, "clearance", "tolerance")

    @property
    def aim(self) -> str:
        return f"ends within {self.tolerance * 100:g} cm"

    def goal_offset(self, part: Part) -> np.ndarray:
        """It is clear of the part however that lies."""
        return np.array([0, 0, part.diameter / 2 + self.clearance])

    def tool_heights(self, part: Part) -> list[tuple[float, bool]]:
        return [(part.diameter + self.clearance, False)]

    def rewards(self, environment: "Environment") -> dict[str, np.ndarray]:
        distance = environment.distance
        return {
            "approach": -2 * distance,
            "near": 1 - np.tanh(distance / 0.1),
            "arrived": 1 - np.tanh(distance / 0.02),
            "calm": -0.02 * np.square(environment.joint_speeds / environment.workcell.arm.units).sum(axis=1),
        }

    def miss(self, environment: "Environment") -> np.ndarray:
        return environment.distance

    def succeeded(self, environment: "Environment") -> np.ndarray:
        return environment.distance < self.tolerance

    def expert_actions(self, environment: "Environment", foresees: bool = False) -> np.ndarray:
        return self.steer(environment, environment.to_goal, None, foresees)
