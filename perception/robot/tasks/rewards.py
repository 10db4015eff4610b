"""Reward terms: the methods of a task that `reward` marks, and their weights."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from perception.errors import require

Term = TypeVar("Term", bound=Callable[..., np.ndarray])

_MAX_WEIGHT = 1000
_WEIGHT_ATTRIBUTE = "default_reward_weight"


def reward(weight: float) -> Callable[[Term], Term]:
    """Marks a task's method, from a `TaskState` to (N,), as a reward term with this default weight.

    The method's name is the term's key under `task.reward_weights`, and its name in the logs.
    """
    require(isinstance(weight, int | float), "@reward needs a weight. Write it as @reward(weight=1.0).")

    def mark(term: Term) -> Term:
        setattr(term, _WEIGHT_ATTRIBUTE, float(weight))
        return term

    return mark


def default_weights(task_class: type) -> dict[str, float]:
    """By the name of each term, with those of base classes first."""
    return {
        name: getattr(member, _WEIGHT_ATTRIBUTE)
        for ancestor in reversed(task_class.__mro__)
        for name, member in vars(ancestor).items()
        if hasattr(member, _WEIGHT_ATTRIBUTE)
    }


def complete_weights(task_class: type, given: Mapping[str, float]) -> dict[str, float]:
    """Checks a config's weights, and adds the default of each term that it leaves out."""
    defaults = default_weights(task_class)
    for name, weight in given.items():
        require(name in defaults, f"reward_weights.{name} is not a reward term. Choose among {', '.join(defaults)}.")
        require(
            abs(weight) <= _MAX_WEIGHT,
            f"reward_weights.{name} is {weight}. It must be between {-_MAX_WEIGHT} and {_MAX_WEIGHT}.",
        )
    return defaults | dict(given)
