"""Viewpoint ranges from the poses found in the photos."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perception.geometry.poses import facing_rotation, transform
from perception.scene.assets import Assets

_MARGIN_DEG, _DISTANCE_MARGIN = 10.0, 1.25
_MIN_WEIGHT = 0.05  # The photos may not show every way that the part will lie.
_ROLL_SPREAD_DEG = 20.0
_CHANCE_FIT = 0.07  # How well a random rotation fits one way of lying, on average.


def _range(values: np.ndarray, low: float, high: float) -> list[float]:
    ends = np.quantile(values, [0.03, 0.97]) + np.array([-_MARGIN_DEG, _MARGIN_DEG])
    return np.clip(ends, low, high).round().tolist()


def aim_viewpoints(assets: Assets, poses: Sequence[np.ndarray]) -> dict[str, Any]:
    """`view` and `part` keys of a scene config, from `camera_from_part` poses.

    A photo does not say which way is up. So each is explained by the way of lying, upright or resting, that leaves
    the camera above the table and most nearly level; ways that explain many photos win the doubtful ones.
    """
    body, part = assets.bodies[0], assets.mesh.part
    ways = np.vstack([[0, 0, 1.0], body.resting_rotations[:, 2]])  # Up, in the mesh's frame.
    facing = np.array([facing_rotation(pose, part.centre) for pose in poses])
    x, y, z = np.einsum("nij,sjk,wk->inws", facing, part.few_symmetry_rotations, ways)
    elevations, rolls = np.degrees(np.arcsin(np.clip(-z, -1, 1))), np.degrees(np.arctan2(-x, -y))
    fits = np.exp(-0.5 * (rolls / _ROLL_SPREAD_DEG) ** 2) * (elevations > -5)
    best_twin = fits.argmax(axis=2)[..., None]
    elevations, rolls, fits = (np.take_along_axis(it, best_twin, 2)[..., 0] for it in (elevations, rolls, fits))
    fits = np.hstack([fits, np.full((len(poses), 1), _CHANCE_FIT)])
    weights = np.concatenate([[1.0], body.resting_chances / 2, [0.5]])
    for _ in range(30):
        shares = fits * weights
        weights = (shares / shares.sum(axis=1, keepdims=True)).mean(axis=0)
    way = (fits * weights).argmax(axis=1)
    lying = np.flatnonzero(way < len(ways))
    distances = [np.linalg.norm(transform(pose, part.centre)) / part.diameter for pose in poses]
    ends = np.quantile(distances, [0.03, 0.97]) * np.array([1 / _DISTANCE_MARGIN, _DISTANCE_MARGIN])
    view = {"distance": np.clip(ends, 1, 40).round(1).tolist()}
    if len(lying):
        view["elevation_deg"] = _range(elevations[lying, way[lying]], 0, 90)
        view["roll_deg"] = _range(rolls[lying, way[lying]], -180, 180)
    kinds = {"upright": weights[0], "resting": weights[1:-1].sum(), "any": weights[-1]}
    return {"view": view, "part": {name: round(max(float(weight), _MIN_WEIGHT), 2) for name, weight in kinds.items()}}
