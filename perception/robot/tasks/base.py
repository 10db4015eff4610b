"""The interface of a task: its timing, observations, rewards, success criterion and scripted expert.

In array shapes, N is the number of environments and J the number of driven joints.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks.actions import MAX_LEAD, ActionMode
from perception.robot.tasks.registry import get_task_class

if TYPE_CHECKING:
    from torch import Tensor

    from perception.robot.envs.environment import Environment
    from perception.robot.model.arm import Arm


class ToolHeight(NamedTuple):
    """A height that the tool must be able to reach everywhere in the region."""

    height: float
    """Metres above the table."""
    pointing_down: bool
    """Whether the tool must also point straight down there."""


@dataclass(frozen=True)
class Task:
    """The base of all tasks. Its fields, and those of a subclass, are the config keys under `task`."""

    name: str = "reach"
    seconds: float = 2.4
    """The length of an episode."""
    control_hz: float = 20.0
    camera_hz: float = 1.25
    max_joint_speed: float = 2.5
    """In rad/s. An action of 1 is a step of this speed times one control period."""
    actions: ActionMode = "relative"
    """Whether that step is from the measured position, or from the last target. Policies with memory use the latter."""
    start_spread: float = 0.25
    """Each joint starts within this many radians of its home position."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "start_spread")
        check_bounds(self, 0.1, 100, "seconds", "max_joint_speed")
        check_bounds(self, 10, 100, "control_hz")
        check_bounds(self, 0.25, self.control_hz, "camera_hz")

    @classmethod
    def variant(cls, values: Mapping[str, Any]) -> type["Task"]:
        """The subclass that the `task` section of a YAML config asks for. `configs.build` calls this."""
        return get_task_class(values.get("name", cls.name))

    @property
    def steps(self) -> int:
        """The number of control steps in an episode."""
        return round(self.seconds * self.control_hz)

    @property
    def steps_per_frame(self) -> int:
        """The number of control steps from one camera frame to the next."""
        return round(self.control_hz / self.camera_hz)

    def action_scale(self, arm: "Arm") -> np.ndarray:
        """The action scale (J,): each joint's step for an action of 1, in radians or metres."""
        return self.max_joint_speed / self.control_hz * arm.units

    def max_lead(self, arm: "Arm") -> np.ndarray:
        """How far (J,) an integrated target may be from its joint. The gripper's is one step, which bounds its grip."""
        action_scale = self.action_scale(arm)
        is_gripper = np.arange(len(action_scale)) >= arm.num_arm_joints
        return np.where(is_gripper, action_scale, np.maximum(action_scale, MAX_LEAD * arm.units))

    @property
    def grasps(self) -> bool:
        """Whether the policy drives the gripper, and the part is simulated with contacts."""
        return False

    @staticmethod
    def training_defaults() -> dict[str, Any]:
        """The defaults of the policy's config that differ for this task, nested as in a YAML file."""
        return {}

    @property
    def success_criterion(self) -> str:
        """The success criterion as a phrase for reports, such as "ends within 3 cm"."""
        raise NotImplementedError

    def goal_offset(self, part: Part) -> np.ndarray:
        """The vector (3,) from the part's centre to the tool's goal, in metres in the base frame."""
        return np.zeros(3)

    def tool_heights(self, part: Part) -> list[ToolHeight]:
        """The heights at which the layout checks that the arm can reach the whole region."""
        raise NotImplementedError

    def features(self, base_from_tool: "Tensor", to_goal: "Tensor", hull_points: "Tensor") -> list["Tensor"]:
        """Extra observations for the actor, each (N, any). They are exported with it, so they are computed in torch.

        Args:
            base_from_tool: (N, 4, 4), by forward kinematics of the joint readings.
            to_goal: (N, 3) from the tool to the estimated goal, in metres in the base frame.
            hull_points: (N, C, 3) from the part's centre to its outermost points at the estimated pose, likewise.
        """
        return []

    def privileged_observations(self, environment: "Environment") -> list[np.ndarray]:
        """Extra observations of the true state for the critic and the teacher, each (N, any)."""
        return []

    def rewards(self, environment: "Environment") -> dict[str, np.ndarray]:
        """The weighted reward terms (N,) by name. The reward is their sum."""
        raise NotImplementedError

    def miss(self, environment: "Environment") -> np.ndarray:
        """How far (N,) each environment is from the goal, in metres."""
        raise NotImplementedError

    def succeeded(self, environment: "Environment") -> np.ndarray:
        """Whether (N,) each episode would be a success if it ended at this step."""
        raise NotImplementedError

    def expert_actions(self, environment: "Environment", compensate_delay: bool = False) -> np.ndarray:
        """The scripted expert's actions (N, J), between -1 and 1. It reads the true state.

        `compensate_delay` is explained at `steering.steer_tool`.
        """
        raise NotImplementedError
