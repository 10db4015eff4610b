"""Calls a task's methods on an environment, and checks what they return, since they may be a user's.

In array shapes, N is the number of environments and J the number of driven joints.
"""

from typing import TYPE_CHECKING

import numpy as np

from perception.errors import require
from perception.robot.tasks.base import Task
from perception.robot.tasks.rewards import default_weights
from perception.robot.tasks.state import TaskState, ToolCommand
from perception.robot.tasks.steering import servo_slowness, steer_gripper, steer_tool

if TYPE_CHECKING:
    from perception.robot.envs.environment import Environment

_MAX_TRANSLATION = 0.05  # Metres that are asked of the inverse kinematics at once, where the tool can hit the part.


def weighted_rewards(environment: "Environment") -> dict[str, np.ndarray]:
    """Each term (N,) by name. The reward is their sum."""
    task = environment.task
    state = TaskState(environment)
    weights = default_weights(type(task)) | task.reward_weights
    return {
        name: weight * checked(getattr(task, name)(state), (state.num_envs,), task, f"the reward term {name}")
        for name, weight in weights.items()
    }


def successes(environment: "Environment") -> np.ndarray:
    task = environment.task
    result = checked(task.success(TaskState(environment)), (environment.num_envs,), task, "success")
    require(result.dtype == bool, f"In the task {task.name}, success gives {result.dtype}. Return True or False.")
    return result


def distances(environment: "Environment") -> np.ndarray:
    task = environment.task
    return checked(task.distance(TaskState(environment)), (environment.num_envs,), task, "distance")


def expert_actions(environment: "Environment", compensate_delay: bool) -> np.ndarray:
    """The actions (N, J) that carry out the expert's `ToolCommand`."""
    task = environment.task
    num_envs = environment.num_envs
    command = task.expert(TaskState(environment))
    require(isinstance(command, ToolCommand), f"In the task {task.name}, expert must return a ToolCommand.")

    translation = checked(command.translation, (num_envs, 3), task, "the expert's translation")
    if task.touches_part:
        max_translation = _MAX_TRANSLATION * servo_slowness(environment)
        excess = np.linalg.norm(translation, axis=1, keepdims=True) / max_translation
        translation = translation / excess.clip(min=1)
    rotation = command.rotation
    if rotation is not None:
        rotation = checked(rotation, (num_envs, 3), task, "the expert's rotation")
    arm_actions = steer_tool(environment, translation, rotation, compensate_delay)
    if not task.grasps:
        return arm_actions

    closing = np.zeros(num_envs, bool)
    if command.closing is not None:
        closing = checked(command.closing, (num_envs,), task, "the expert's closing")
    return np.column_stack([arm_actions, steer_gripper(environment, closing)])


def checked(value: object, shape: tuple[int, ...], task: Task, source: str) -> np.ndarray:
    """`value` as an array of finite numbers of this shape. `source` names the method that gave it."""
    array = np.asarray(value)
    subject = f"In the task {task.name}, {source}"
    require(array.dtype.kind in "biuf", f"{subject} gives {type(value).__name__}. Return an array of numbers.")
    require(array.shape == shape, f"{subject} has the shape {array.shape}. It must be {shape}.")
    require(np.isfinite(array).all(), f"{subject} is NaN or infinite. Look for a division by zero.")
    return array
