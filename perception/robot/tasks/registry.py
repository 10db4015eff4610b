"""The table from a task's name, which is the config key `task.name`, to its class."""

from typing import TYPE_CHECKING, TypeVar

from perception.errors import UserError

if TYPE_CHECKING:
    from perception.robot.tasks.base import Task

TaskType = TypeVar("TaskType", bound="Task")

TASKS: dict[str, type["Task"]] = {}
"""Each task's class by its name, in the order of registration."""


def register_task(task_class: type[TaskType]) -> type[TaskType]:
    """A class decorator that registers a task under the default value of its `name` field."""
    name = task_class.name
    if name in TASKS:
        raise ValueError(f"{TASKS[name].__name__} is already registered as {name!r}. Give the new task its own name.")
    TASKS[name] = task_class
    return task_class


def get_task_class(name: object) -> type["Task"]:
    """Looks up a task. `name` comes straight from a user's config, so it may be of any type."""
    if not isinstance(name, str) or name not in TASKS:
        raise UserError(f"task.name is {name!r}. Choose among {', '.join(TASKS)}.")
    return TASKS[name]
