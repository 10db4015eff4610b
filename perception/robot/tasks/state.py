"""What a task may read of the simulation, and what its scripted expert answers with.

In array shapes, N is the number of environments and J the number of driven joints. Positions are in metres in the base
frame. The tool's z axis is the direction in which it points.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perception.errors import require
from perception.robot.tasks.grasping import Grasp, measure_grasp, plan_pick_up

if TYPE_CHECKING:
    from perception.robot.envs.environment import Environment


class ToolCommand(NamedTuple):
    """Where a scripted expert wants the tool. Inverse kinematics takes the joints a step towards that."""

    translation: np.ndarray
    """(N, 3) from the tool to where it should be."""
    rotation: np.ndarray | None = None
    """(N, 3) rotation vectors by which it should rotate, in the base frame. None leaves it free to rotate."""
    closing: np.ndarray | None = None
    """(N,) whether the jaws should squeeze. Elsewhere, and with None, they open."""


class TaskState:
    """The true state of N environments at one control step. Nothing that is done to its arrays reaches the physics."""

    def __init__(self, environment: "Environment") -> None:
        self._environment = environment
        self.num_envs: int = environment.num_envs
        self.table_height: float = environment.workcell.table_height
        self.part_diameter: float = environment.workcell.part.diameter

    @property
    def goal(self) -> np.ndarray:
        """(3,) what the task's `goal` returned."""
        goal = self._environment.workcell.goal
        require(goal is not None, f"The task {self._environment.task.name} reads state.goal. Give it a goal method.")
        return np.array(goal)

    @property
    def joint_velocities(self) -> np.ndarray:
        """(N, J) in rad/s. A slide's is scaled as its actions are."""
        return self._environment.joint_speeds / self._environment.workcell.arm.units

    @property
    def tool_position(self) -> np.ndarray:
        """(N, 3). With a gripper, the tool is between the open fingertips."""
        return self._environment.base_from_tool[:, :3, 3].copy()

    @property
    def tool_rotation(self) -> np.ndarray:
        """(N, 3, 3), whose columns are the tool's axes."""
        return self._environment.base_from_tool[:, :3, :3].copy()

    @property
    def part_position(self) -> np.ndarray:
        """(N, 3) of the middle of the part's bounding box."""
        return self._environment.part_centres

    @property
    def part_rotation(self) -> np.ndarray:
        """(N, 3, 3), whose columns are the axes of the part's mesh."""
        return self._environment.base_from_part[:, :3, :3].copy()

    @property
    def part_velocity(self) -> np.ndarray:
        """(N, 3) in m/s."""
        return self._environment.part_velocities

    @property
    def part_points(self) -> np.ndarray:
        """Vectors (N, C, 3) from `part_position` to a few dozen of the part's outermost points."""
        return self._environment.part_hull_points

    @property
    def part_clearance(self) -> np.ndarray:
        """The height (N,) of the part's lowest point above the table."""
        return self._environment.part_clearance

    @property
    def is_between_jaws(self) -> np.ndarray:
        """Whether (N,) the part is between the jaws."""
        return self._grasp.between_jaws.copy()

    @property
    def is_held(self) -> np.ndarray:
        """Whether (N,) the jaws are also pressing on it."""
        return self._grasp.held.copy()

    def object_position(self, name: str) -> np.ndarray:
        """(N, 3) of the point of a `SceneObject` that starts on the table, at its `position`."""
        return self._base_from_object(name)[:, :3, 3]

    def object_rotation(self, name: str) -> np.ndarray:
        """(N, 3, 3), whose columns are the axes of a `SceneObject`."""
        return self._base_from_object(name)[:, :3, :3]

    def pick_up(self) -> tuple[ToolCommand, np.ndarray]:
        """The next command of a scripted grasp from above, and whether (N,) the part can be carried."""
        self._require_gripper()
        plan = plan_pick_up(self._environment)
        return ToolCommand(plan.translation, plan.rotation, plan.closing), plan.held

    @cached_property
    def _grasp(self) -> Grasp:
        self._require_gripper()
        return measure_grasp(self._environment)

    def _require_gripper(self) -> None:
        task = self._environment.task
        require(task.grasps, f"The task {task.name} asks about the jaws, but has no gripper. Give it `grasps = True`.")

    def _base_from_object(self, name: str) -> np.ndarray:
        names = [added.name for added in self._environment.workcell.objects]
        require(
            name in names,
            f"The task {self._environment.task.name} asks for the object {name}. It has {', '.join(names) or 'none'}.",
        )
        return self._environment.base_from_objects[:, names.index(name)].copy()
