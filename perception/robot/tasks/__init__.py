"""The tasks that a policy can be trained for. `perception.tasks` has the public names, for tasks outside the package.

The command line imports this package to check names, so it must import neither torch nor MuJoCo.
"""

from perception.robot.tasks import lift, place, reach  # noqa: F401  Importing a task's file registers it.
from perception.robot.tasks.base import Task
from perception.robot.tasks.registry import TASKS, get_task_class, register_task

__all__ = ["TASKS", "Task", "get_task_class", "register_task"]
