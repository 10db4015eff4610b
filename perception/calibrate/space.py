"""The search space: the randomization ranges that calibration may move, and their bounds.

Keys are in the stored spelling (see `formats/migrations.py`), because a search's journal records them as the names of
its parameters.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from perception.data.augment import AugmentConfig
from perception.formats.configs import merged, to_stored
from perception.scene.config import SceneConfig

Settings = dict[str, Any]
"""Nested config values as YAML holds them, under the keys `scene` and `augment`, in the stored spelling."""


class Bounds(NamedTuple):
    minimum: float
    maximum: float


class RangeBounds(NamedTuple):
    """The bounds of each end of a range. They do not meet, so the range keeps some width: variety is what transfers."""

    low: Bounds
    high: Bounds


_SEARCH_SPACE: dict[str, Bounds | RangeBounds] = {
    "scene.lights.intensity": RangeBounds(low=Bounds(0.05, 0.6), high=Bounds(0.7, 1.8)),
    "scene.lights.ambient": RangeBounds(low=Bounds(0.05, 0.5), high=Bounds(0.6, 1.1)),
    "scene.lights.shadow_share": Bounds(0.2, 1.0),
    "scene.materials.saturation": RangeBounds(low=Bounds(0.0, 0.2), high=Bounds(0.3, 1.0)),
    "scene.materials.brightness": RangeBounds(low=Bounds(0.0, 0.4), high=Bounds(0.5, 1.0)),
    "scene.materials.background_tile": RangeBounds(low=Bounds(0.5, 3.0), high=Bounds(3.5, 16.0)),
    "scene.materials.background_textured_share": Bounds(0.4, 1.0),
    "scene.materials.textured_share": Bounds(0.1, 0.9),
    "scene.clutter.occluded_share": Bounds(0.3, 0.9),
    "augment.blur_share": Bounds(0.1, 1.0),
    "augment.jpeg_share": Bounds(0.0, 0.8),
    "augment.noise": Bounds(0.005, 0.1),
    "augment.white_balance": Bounds(1.03, 1.3),
    "augment.exposure": Bounds(1.1, 1.8),
}
_DECIMALS = 3  # Of the values in the configs that calibration writes.


def _parameter_bounds() -> dict[str, Bounds]:
    parameters = {}
    for key, bounds in _SEARCH_SPACE.items():
        if isinstance(bounds, RangeBounds):
            parameters[f"{key}.low"] = bounds.low
            parameters[f"{key}.high"] = bounds.high
        else:
            parameters[key] = bounds
    return parameters


PARAMETERS = _parameter_bounds()
"""Optuna's scalar parameters, by name. A range has two, whose names end in `.low` and `.high`."""


def default_settings(scene: SceneConfig) -> Settings:
    """The given scene ranges, with the default augmentation."""
    return {"scene": to_stored(scene), "augment": to_stored(AugmentConfig())}


def to_parameters(settings: Settings) -> dict[str, float]:
    """The point of the search space that is nearest to `settings`."""
    values = {}
    for key, bounds in _SEARCH_SPACE.items():
        value = _get_nested(settings, key)
        if isinstance(bounds, RangeBounds):
            low, high = value
            values[f"{key}.low"] = low
            values[f"{key}.high"] = high
        else:
            values[key] = value
    return {name: _clip(value, PARAMETERS[name]) for name, value in values.items()}


def to_settings(parameters: Mapping[str, float]) -> Settings:
    """The settings that a point of the search space stands for. They hold only the keys that are searched."""
    rounded = {name: round(value, _DECIMALS) for name, value in parameters.items()}
    settings: Settings = {}
    for key, bounds in _SEARCH_SPACE.items():
        is_range = isinstance(bounds, RangeBounds)
        value = [rounded[f"{key}.low"], rounded[f"{key}.high"]] if is_range else rounded[key]
        settings = merged(settings, _nest(key, value))
    return settings


def _clip(value: float, bounds: Bounds) -> float:
    return min(max(value, bounds.minimum), bounds.maximum)


def _get_nested(settings: Settings, dotted_key: str) -> Any:
    value = settings
    for name in dotted_key.split("."):
        value = value[name]
    return value


def _nest(dotted_key: str, value: Any) -> Settings:
    """Turns "a.b" and 1 into {"a": {"b": 1}}."""
    for name in reversed(dotted_key.split(".")):
        value = {name: value}
    return value
