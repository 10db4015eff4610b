"""The interface of a task: its timing, objects, goal, rewards, success criterion and scripted expert.

In array shapes, N is the number of environments and J the number of driven joints.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks.actions import MAX_LEAD, ActionMode
from perception.robot.tasks.grasping import grasp_features, pick_up_heights
from perception.robot.tasks.layout import SceneObject, TaskLayout, ToolHeight
from perception.robot.tasks.registry import get_task_class, task_name
from perception.robot.tasks.rewards import complete_weights
from perception.robot.tasks.state import TaskState, ToolCommand

if TYPE_CHECKING:
    from torch import Tensor

    from perception.robot.envs.environment import Environment
    from perception.robot.model.arm import Arm


@dataclass(frozen=True)
class Task:
    """The base of all tasks. Its fields, and those of a subclass, are the config keys under `task`.

    A subclass is a frozen dataclass too. It defines `success`, and reward terms with `@reward`. The members from
    `touches_part` to `expert` are public, and those after them are internal.
    """

    name: str = "reach"
    """A built-in task's name, or `module:Class`."""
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
    reward_weights: dict[str, float] = field(default_factory=dict, hash=False)
    """By the name of a reward term. One that is left out has the weight that `@reward` gave it."""

    touches_part = False
    """Whether the part is simulated with contacts. Otherwise it is only a pose, which nothing can disturb."""
    grasps = False
    """Whether the policy drives the gripper. That implies `touches_part`."""

    def __init_subclass__(cls) -> None:
        cls.touches_part = cls.touches_part or cls.grasps

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "start_spread")
        check_bounds(self, 0.1, 100, "seconds", "max_joint_speed")
        check_bounds(self, 10, 100, "control_hz")
        check_bounds(self, 0.25, self.control_hz, "camera_hz")
        object.__setattr__(self, "name", task_name(type(self), self.name))
        object.__setattr__(self, "reward_weights", complete_weights(type(self), self.reward_weights))

    def goal(self, layout: TaskLayout) -> ArrayLike | None:
        """The point (3,) to which the part's centre is to be brought, if there is one. All episodes share it."""
        return None

    def objects(self, layout: TaskLayout, goal: np.ndarray | None) -> Sequence[SceneObject]:
        """What the workcell holds besides the arm, the table and the part. The part starts clear of them."""
        return []

    def success(self, state: TaskState) -> np.ndarray:
        """Whether (N,) each episode would be a success if it ended at this step."""
        raise NotImplementedError

    @property
    def success_criterion(self) -> str:
        """The success criterion as a phrase for reports, such as "ends within 3 cm"."""
        return "succeeds"

    def distance(self, state: TaskState) -> np.ndarray:
        """How far (N,) each episode is from success, in metres, for logs and reports.

        The default is from the part to the goal, or without a goal from the tool to the part.
        """
        has_goal = type(self).goal is not Task.goal
        return np.linalg.norm((state.goal if has_goal else state.tool_position) - state.part_position, axis=1)

    def expert(self, state: TaskState) -> ToolCommand:
        """A scripted expert, which the policy imitates before PPO. It must be able to take over at any step.

        The default is not imitated. It only goes to the part, so that an encoder is trained and measured on such views.
        """
        if self.grasps:
            return state.pick_up()[0]
        return ToolCommand(state.part_position - state.tool_position)

    @classmethod
    def has_expert(cls) -> bool:
        return cls.expert is not Task.expert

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

    @classmethod
    def training_defaults(cls) -> dict[str, Any]:
        """The defaults of the policy's config that differ for this task, nested as in a YAML file."""
        defaults: dict[str, Any] = {"distil": {"teacher": "script"}} if cls.has_expert() else {}
        if not cls.touches_part:
            return defaults
        return defaults | {
            "iterations": 300,
            "perception_noise_frames": 90,
            "memory": "history",
            "workcell": {"uses_table": True},
            "randomization": {"mode": "adaptive"},
            "ppo": {"gamma": 0.97, "entropy": 0.0 if cls.has_expert() else 0.002},
        }

    def goal_offset(self, part: Part) -> np.ndarray:
        """The vector (3,) from the part's centre to where the tool goes first, in metres in the base frame."""
        return np.zeros(3)

    def tool_heights(self, part: Part) -> list[ToolHeight]:
        """The heights at which the layout checks that the arm can reach the whole region."""
        if self.touches_part:
            return pick_up_heights(part)
        return [ToolHeight(part.diameter, pointing_down=False)]

    def features(self, base_from_tool: "Tensor", to_goal: "Tensor", hull_points: "Tensor") -> list["Tensor"]:
        """Extra observations for the actor, each (N, any). They are exported with it, so they are computed in torch.

        Args:
            base_from_tool: (N, 4, 4), by forward kinematics of the joint readings.
            to_goal: (N, 3) from the tool to the estimated goal, in metres in the base frame.
            hull_points: (N, C, 3) from the part's centre to its outermost points at the estimated pose, likewise.
        """
        return grasp_features(base_from_tool, to_goal, hull_points) if self.touches_part else []

    def privileged_observations(self, state: TaskState) -> list[np.ndarray]:
        """Extra observations of the true state for the critic and the teacher, each (N, any)."""
        terms = []
        if self.touches_part:
            terms += [state.part_position, state.part_velocity, state.part_clearance[:, None]]
        if self.grasps:
            terms.append(np.stack([state.is_between_jaws, state.is_held], axis=1))
        return terms

    def succeeded(self, environment: "Environment") -> np.ndarray:
        return environment.succeeded()

    def miss(self, environment: "Environment") -> np.ndarray:
        return environment.miss()

    def expert_actions(self, environment: "Environment", compensate_delay: bool = False) -> np.ndarray:
        return environment.expert_actions(compensate_delay)
