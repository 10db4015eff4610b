"""The lift task: grasp the part from above, and hold it clear of the table."""

from dataclasses import dataclass

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks.base import Task
from perception.robot.tasks.layout import ToolHeight
from perception.robot.tasks.registry import register_task
from perception.robot.tasks.rewards import reward
from perception.robot.tasks.state import TaskState, ToolCommand

_LIFT_OVERSHOOT = 0.025  # Metres above the required height that the scripted expert aims for.


@register_task
@dataclass(frozen=True)
class Lift(Task):
    name: str = "lift"
    seconds: float = 4.0
    start_spread: float = 0.15
    height: float = 0.05
    """An episode succeeds if it ends with the part in the jaws, and all of it this many metres above the table."""

    grasps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 0.005, 1, "height")

    @reward(weight=0.05)
    def near(self, state: TaskState) -> np.ndarray:
        """The tool's closeness to the part, on a scale of 5 cm."""
        return 1 - np.tanh(_tool_to_part(state) / 0.05)

    @reward(weight=0.05)
    def held(self, state: TaskState) -> np.ndarray:
        return state.is_held

    @reward(weight=0.1)
    def rising(self, state: TaskState) -> np.ndarray:
        """The part's height between the jaws, as a fraction of the required height. Far too high counts against it."""
        progress = (state.part_clearance / self.height).clip(min=0)
        excess_height = (progress - 2.5).clip(min=0)
        return state.is_between_jaws * np.minimum(progress, 1.3) - excess_height / 2

    @reward(weight=0.1)
    def lifted(self, state: TaskState) -> np.ndarray:
        return state.is_between_jaws & (state.part_clearance >= self.height)

    @reward(weight=-0.001)
    def calm(self, state: TaskState) -> np.ndarray:
        return np.square(state.joint_velocities).sum(axis=1)

    def success(self, state: TaskState) -> np.ndarray:
        return (state.part_clearance >= self.height) & (_tool_to_part(state) < state.part_diameter)

    @property
    def success_criterion(self) -> str:
        return f"holds the part {self.height * 100:g} cm up"

    def distance(self, state: TaskState) -> np.ndarray:
        return (self.height - state.part_clearance).clip(min=0)

    def expert(self, state: TaskState) -> ToolCommand:
        """Picks the part up and rises."""
        command, is_carried = state.pick_up()
        command.translation[is_carried, 2] = self.height + _LIFT_OVERSHOOT - state.part_clearance[is_carried]
        return command

    def tool_heights(self, part: Part) -> list[ToolHeight]:
        return [*super().tool_heights(part), ToolHeight(part.diameter + self.height, pointing_down=False)]

    def privileged_observations(self, state: TaskState) -> list[np.ndarray]:
        progress = state.part_clearance / self.height
        return [np.stack([state.is_between_jaws, state.is_held, progress], axis=1)]


def _tool_to_part(state: TaskState) -> np.ndarray:
    return np.linalg.norm(state.part_position - state.tool_position, axis=1)
