"""From a task's name, which is the config key `task.name`, to its class: a built-in one, or a user's `module:Class`."""

import dataclasses
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar, get_origin, get_type_hints

from perception.errors import UserError, require
from perception.robot.tasks.rewards import default_weights

if TYPE_CHECKING:
    from perception.robot.tasks.base import Task

TaskType = TypeVar("TaskType", bound="Task")

TASKS: dict[str, type["Task"]] = {}
"""Each built-in task's class by its name, in the order of registration."""


def register_task(task_class: type[TaskType]) -> type[TaskType]:
    """A class decorator that registers a task under the default value of its `name` field."""
    name = task_class.name
    if name in TASKS:
        raise ValueError(f"{TASKS[name].__name__} is already registered as {name!r}. Give the new task its own name.")
    TASKS[name] = task_class
    return task_class


def task_name(task_class: type["Task"], given: str = "") -> str:
    """The name by which `get_task_class` finds a class. A `module:Class` that was `given` for it is kept."""
    if ":" in given:
        return given
    if TASKS.get(task_class.name) is task_class:
        return task_class.name
    return f"{task_class.__module__}:{task_class.__name__}"


def get_task_class(name: object) -> type["Task"]:
    """Looks up a task. `name` comes straight from a user's config, so it may be of any type."""
    if isinstance(name, str) and name in TASKS:
        return TASKS[name]
    if isinstance(name, str) and ":" in name:
        return _import_task_class(name)
    raise UserError(f"The task is {name!r}. Choose among {', '.join(TASKS)}, or give your own as module:Class.")


def _import_task_class(name: str) -> type["Task"]:
    """The name may come from a stored file, so it can only be that of a module on Python's path, and never a file's."""
    module_name, _, class_name = name.rpartition(":")
    packages = module_name.split(".")
    is_import_path = all(word.isidentifier() for word in [*packages, class_name])
    # Importing a package's __main__ would run that program.
    require(
        is_import_path and packages[-1] != "py" and "__main__" not in packages[1:],
        f"The task is {name}. Give module:Class as Python imports it, such as push_task:Push for a push_task.py in "
        "the current folder or on PYTHONPATH.",
    )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"The task {name} cannot be loaded ({error}). It must be in the current folder or on PYTHONPATH, and be "
            "importable by itself."
        ) from error
    return _checked_class(getattr(module, class_name, None), name)


def _checked_class(task_class: object, name: str) -> type["Task"]:
    from perception.robot.tasks.base import Task  # It imports this module.

    module_name, _, class_name = name.partition(":")
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise UserError(
            f"{module_name} has no {class_name} that is a subclass of perception.tasks.Task. Check the name."
        )

    fields = {field.name: field for field in dataclasses.fields(task_class)}
    for key, hint in get_type_hints(task_class).items():
        if get_origin(hint) is ClassVar:
            continue
        field = fields.get(key)
        has_default = field and (field.default, field.default_factory) != (dataclasses.MISSING, dataclasses.MISSING)
        # Without an annotation or the decorator, a subclass's new default would silently be ignored.
        require(
            field and has_default and getattr(task_class, key, field.default) is field.default,
            f"{name} does not make {key} a config key. Decorate the class with @dataclass(frozen=True), and write "
            f"`{key}: TYPE = DEFAULT`.",
        )

    require(task_class.success is not Task.success, f"{name} has no method success. Add it.")
    terms = default_weights(task_class)
    require(terms, f"{name} has no reward term. Mark a method with @reward(weight=...).")
    for term in terms:
        require(not hasattr(Task, term), f"{name} has a reward term called {term}, a name that Task uses. Rename it.")
    return task_class
