"""The reach task: bring the tool to a point just above the part."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks.base import Task
from perception.robot.tasks.layout import ToolHeight
from perception.robot.tasks.registry import register_task
from perception.robot.tasks.rewards import reward
from perception.robot.tasks.state import TaskState, ToolCommand


@register_task
@dataclass(frozen=True)
class Reach(Task):
    name: str = "reach"
    clearance: float = 0.02
    """The tool's goal is this many metres above a sphere of the part's diameter."""
    tolerance: float = 0.03
    """An episode succeeds if it ends with the tool within this many metres of that goal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 0, 1, "clearance", "tolerance")

    @reward(weight=-2.0)
    def approach(self, state: TaskState) -> np.ndarray:
        """Per metre from the goal."""
        return self.distance(state)

    @reward(weight=1.0)
    def near(self, state: TaskState) -> np.ndarray:
        """Closeness to the goal, on a scale of 10 cm."""
        return 1 - np.tanh(self.distance(state) / 0.1)

    @reward(weight=1.0)
    def arrived(self, state: TaskState) -> np.ndarray:
        """The same on a scale of 2 cm."""
        return 1 - np.tanh(self.distance(state) / 0.02)

    @reward(weight=-0.02)
    def calm(self, state: TaskState) -> np.ndarray:
        return np.square(state.joint_velocities).sum(axis=1)

    def success(self, state: TaskState) -> np.ndarray:
        return self.distance(state) < self.tolerance

    @property
    def success_criterion(self) -> str:
        return f"ends within {self.tolerance * 100:g} cm"

    def distance(self, state: TaskState) -> np.ndarray:
        return np.linalg.norm(self._to_goal(state), axis=1)

    def expert(self, state: TaskState) -> ToolCommand:
        return ToolCommand(self._to_goal(state))

    @classmethod
    def training_defaults(cls) -> dict[str, Any]:
        """PPO learns this by itself, so the expert is not imitated."""
        return {}

    def goal_offset(self, part: Part) -> np.ndarray:
        return self._offset(part.diameter)

    def tool_heights(self, part: Part) -> list[ToolHeight]:
        return [ToolHeight(part.diameter + self.clearance, pointing_down=False)]

    def _offset(self, part_diameter: float) -> np.ndarray:
        """The goal is clear of the part in any orientation."""
        return np.array([0, 0, part_diameter / 2 + self.clearance])

    def _to_goal(self, state: TaskState) -> np.ndarray:
        return state.part_position + self._offset(state.part_diameter) - state.tool_position
