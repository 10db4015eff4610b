"""The ranges that calibration may move. Each keeps some width, since variety is what transfers."""

from typing import Any

from perception.formats.configs import merged

BOUNDS: dict[str, tuple[float, float] | tuple[tuple[float, float], tuple[float, float]]] = {
    "scene.lights.intensity": ((0.05, 0.6), (0.7, 1.8)),
    "scene.lights.ambient": ((0.05, 0.5), (0.6, 1.1)),
    "scene.lights.shadow_share": (0.2, 1.0),
    "scene.materials.saturation": ((0.0, 0.2), (0.3, 1.0)),
    "scene.materials.brightness": ((0.0, 0.4), (0.5, 1.0)),
    "scene.materials.background_tile": ((0.5, 3.0), (3.5, 16.0)),
    "scene.materials.background_textured_share": (0.4, 1.0),
    "scene.materials.textured_share": (0.1, 0.9),
    "scene.clutter.occluded_share": (0.3, 0.9),
    "augment.blur_share": (0.1, 1.0),
    "augment.jpeg_share": (0.0, 0.8),
    "augment.noise": (0.005, 0.1),
    "augment.white_balance": (1.03, 1.3),
    "augment.exposure": (1.1, 1.8),
}
"""For a number, its bounds. For a range, the bounds of its low end and of its high end."""


def _parameters(key: str) -> dict[str, Any]:
    bounds = BOUNDS[key]
    return {f"{key}.low": bounds[0], f"{key}.high": bounds[1]} if isinstance(bounds[0], tuple) else {key: bounds}


PARAMETERS: dict[str, tuple[float, float]] = {name: ends for key in BOUNDS for name, ends in _parameters(key).items()}


def to_parameters(settings: dict[str, Any]) -> dict[str, float]:
    """The nearest point of the space to nested `scene` and `augment` settings."""
    found = {}
    for key in BOUNDS:
        value: Any = settings
        for name in key.split("."):
            value = value[name]
        for (name, (low, high)), end in zip(
            _parameters(key).items(), value if isinstance(value, list) else [value], strict=True
        ):
            found[name] = min(max(end, low), high)
    return found


def to_settings(parameters: dict[str, float]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in BOUNDS:
        ends = [round(parameters[name], 3) for name in _parameters(key)]
        value: Any = ends if len(ends) == 2 else ends[0]
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = merged(settings, value)
    return settings
