"""The lift task: grasp the part from above, and hold it clear of the table."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks.base import Task, ToolHeight
from perception.robot.tasks.grasping import grasp_features, measure_grasp, pick_up_heights, plan_pick_up
from perception.robot.tasks.registry import register_task
from perception.robot.tasks.steering import steer_gripper, steer_tool

if TYPE_CHECKING:
    from torch import Tensor

    from perception.robot.envs.environment import Environment

_LIFT_OVERSHOOT = 0.025  # Metres above the required height that the scripted expert aims for.
_MAX_TRANSLATION = 0.05  # Metres that it asks of the inverse kinematics at once.


@dataclass(frozen=True)
class LiftRewardWeights:
    near: float = 0.05
    """For the tool's closeness to the part, on a scale of 5 cm."""
    held: float = 0.05
    """While the jaws press on the part."""
    rising: float = 0.1
    """For the part's height between the jaws, as a fraction of the required height. Far too high counts against it."""
    lifted: float = 0.1
    """While the part is between the jaws and high enough."""
    calm: float = -0.001
    """For the sum of the squared joint speeds, in rad/s."""

    def __post_init__(self) -> None:
        check_bounds(self, -1000, 1000, "near", "held", "rising", "lifted", "calm")


@register_task
@dataclass(frozen=True)
class Lift(Task):
    name: str = "lift"
    seconds: float = 4.0
    start_spread: float = 0.15
    height: float = 0.05
    """An episode succeeds if it ends with the part in the jaws, and all of it this many metres above the table."""
    reward_weights: LiftRewardWeights = field(default_factory=LiftRewardWeights)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 0.005, 1, "height")

    @property
    def grasps(self) -> bool:
        return True

    @staticmethod
    def training_defaults() -> dict[str, Any]:
        return {
            "iterations": 300,
            "perception_noise_frames": 90,
            "memory": "history",
            "workcell": {"uses_table": True},
            "randomization": {"mode": "adaptive"},
            "distil": {"teacher": "script"},
            "ppo": {"gamma": 0.97, "entropy": 0.0},
        }

    @property
    def success_criterion(self) -> str:
        return f"holds the part {self.height * 100:g} cm up"

    def tool_heights(self, part: Part) -> list[ToolHeight]:
        return [*pick_up_heights(part), ToolHeight(part.diameter + self.height, pointing_down=False)]

    def features(self, base_from_tool: "Tensor", to_goal: "Tensor", hull_points: "Tensor") -> list["Tensor"]:
        return grasp_features(base_from_tool, to_goal, hull_points)

    def privileged_observations(self, environment: "Environment") -> list[np.ndarray]:
        grasp = measure_grasp(environment)
        progress = environment.part_clearance / self.height
        return [np.stack([grasp.between_jaws, grasp.held, progress], axis=1)]

    def rewards(self, environment: "Environment") -> dict[str, np.ndarray]:
        weights = self.reward_weights
        grasp = measure_grasp(environment)
        progress = (environment.part_clearance / self.height).clip(min=0)
        excess_height = (progress - 2.5).clip(min=0)
        joint_speeds = environment.joint_speeds / environment.workcell.arm.units
        return {
            "near": weights.near * (1 - np.tanh(environment.distance / 0.05)),
            "held": weights.held * grasp.held,
            "rising": weights.rising * (grasp.between_jaws * np.minimum(progress, 1.3) - excess_height / 2),
            "lifted": weights.lifted * (grasp.between_jaws & (progress >= 1)),
            "calm": weights.calm * np.square(joint_speeds).sum(axis=1),
        }

    def miss(self, environment: "Environment") -> np.ndarray:
        return (self.height - environment.part_clearance).clip(min=0)

    def succeeded(self, environment: "Environment") -> np.ndarray:
        is_high_enough = environment.part_clearance >= self.height
        is_at_the_tool = environment.distance < environment.workcell.part.diameter
        return is_high_enough & is_at_the_tool

    def expert_actions(self, environment: "Environment", compensate_delay: bool = False) -> np.ndarray:
        """Picks the part up and rises."""
        translation, rotation, closing, held = plan_pick_up(environment)
        translation[held, 2] = self.height + _LIFT_OVERSHOOT - environment.part_clearance[held]
        translation /= (np.linalg.norm(translation, axis=1, keepdims=True) / _MAX_TRANSLATION).clip(min=1)

        arm_actions = steer_tool(environment, translation, rotation, compensate_delay)
        return np.column_stack([arm_actions, steer_gripper(environment, closing)])
