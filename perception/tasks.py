"""The public names with which to write a task of your own. See docs/guides/tasks.md."""

from perception.robot.tasks.base import Task
from perception.robot.tasks.layout import Box, SceneObject, TaskLayout
from perception.robot.tasks.rewards import reward
from perception.robot.tasks.state import TaskState, ToolCommand

__all__ = ["Box", "SceneObject", "Task", "TaskLayout", "TaskState", "ToolCommand", "reward"]
