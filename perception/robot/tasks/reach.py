"""The reach task: bring the tool to a point just above the part."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks.base import Task, ToolHeight
from perception.robot.tasks.registry import register_task
from perception.robot.tasks.steering import steer_tool

if TYPE_CHECKING:
    from perception.robot.envs.environment import Environment

_COARSE_REWARD_SCALE = 0.1  # Metres.
_FINE_REWARD_SCALE = 0.02  # Metres.


@dataclass(frozen=True)
class ReachRewardWeights:
    approach: float = -2.0
    """Per metre from the goal."""
    near: float = 1.0
    """For closeness to the goal, on a scale of 10 cm."""
    arrived: float = 1.0
    """The same on a scale of 2 cm."""
    calm: float = -0.02
    """For the sum of the squared joint speeds, in rad/s."""

    def __post_init__(self) -> None:
        check_bounds(self, -1000, 1000, "approach", "near", "arrived", "calm")


@register_task
@dataclass(frozen=True)
class Reach(Task):
    name: str = "reach"
    clearance: float = 0.02
    """The goal is this many metres above a sphere of the part's diameter."""
    tolerance: float = 0.03
    """An episode succeeds if it ends with the tool within this many metres of the goal."""
    reward_weights: ReachRewardWeights = field(default_factory=ReachRewardWeights)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 0, 1, "clearance", "tolerance")

    @property
    def success_criterion(self) -> str:
        return f"ends within {self.tolerance * 100:g} cm"

    def goal_offset(self, part: Part) -> np.ndarray:
        """The goal is clear of the part in any orientation."""
        return np.array([0, 0, part.diameter / 2 + self.clearance])

    def tool_heights(self, part: Part) -> list[ToolHeight]:
        return [ToolHeight(part.diameter + self.clearance, pointing_down=False)]

    def rewards(self, environment: "Environment") -> dict[str, np.ndarray]:
        weights = self.reward_weights
        distance = environment.distance
        joint_speeds = environment.joint_speeds / environment.workcell.arm.units
        return {
            "approach": weights.approach * distance,
            "near": weights.near * (1 - np.tanh(distance / _COARSE_REWARD_SCALE)),
            "arrived": weights.arrived * (1 - np.tanh(distance / _FINE_REWARD_SCALE)),
            "calm": weights.calm * np.square(joint_speeds).sum(axis=1),
        }

    def miss(self, environment: "Environment") -> np.ndarray:
        return environment.distance

    def succeeded(self, environment: "Environment") -> np.ndarray:
        return environment.distance < self.tolerance

    def expert_actions(self, environment: "Environment", compensate_delay: bool = False) -> np.ndarray:
        return steer_tool(environment, environment.to_goal, rotation=None, compensate_delay=compensate_delay)
