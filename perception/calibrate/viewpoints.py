"""Fits the viewpoint ranges to the poses that an encoder estimated in the photos.

A photo does not say which way is up. So each pose is explained by the support, upright or one of the stable resting
poses, that leaves the camera above the table and most nearly level. The supports form a mixture model, whose weights
are fitted by expectation maximization, so those that explain many photos win the doubtful ones. The mixture's last
component is a part in any orientation at all.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from perception.geometry.part import Part
from perception.geometry.poses import allocentric_rotation, transform
from perception.scene.assets import Assets, Body

_RANGE_QUANTILES = (0.03, 0.97)
_ANGLE_MARGIN_DEG = 10.0
_DISTANCE_MARGIN = 1.25  # A factor.
_ROLL_DEVIATION_DEG = 20.0
_MIN_ELEVATION_DEG = -5  # Any lower, and the camera would be under the table.
_RANDOM_ROTATION_LIKELIHOOD = 0.07  # How well a random rotation fits any one support, on average.
_EM_ITERATIONS = 30
_MIN_ORIENTATION_WEIGHT = 0.05  # The photos may not show every way that the part will lie.


class ViewpointRanges(TypedDict):
    """Values for two sections of a scene config."""

    view: dict[str, list[float]]
    """The range `distance` and, if any pose fits a support, `elevation_deg` and `roll_deg`."""
    part: dict[str, float]
    """The weights `upright`, `resting` and `any`."""


class _SupportHypotheses(NamedTuple):
    """The camera's angles in each photo if the part lay on each support. All three are (photos, supports)."""

    elevation_deg: np.ndarray
    roll_deg: np.ndarray
    likelihood: np.ndarray


def fit_viewpoint_ranges(assets: Assets, poses: Sequence[np.ndarray]) -> ViewpointRanges:
    """Returns ranges that cover the given `camera_from_part` poses, each (4, 4), with a margin."""
    body = assets.bodies[0]
    hypotheses = _support_hypotheses(body, poses)
    support_count = hypotheses.likelihood.shape[1]
    any_orientation = np.full((len(poses), 1), _RANDOM_ROTATION_LIKELIHOOD)
    likelihoods = np.hstack([hypotheses.likelihood, any_orientation])
    weights = _fit_mixture_weights(likelihoods, initial=np.concatenate([[1.0], body.resting_probs / 2, [0.5]]))

    best_components = (likelihoods * weights).argmax(axis=1)
    supported_photos = np.flatnonzero(best_components < support_count)
    supports = best_components[supported_photos]

    view = {"distance": _distance_range(body.mesh.part, poses)}
    if len(supported_photos):
        view["elevation_deg"] = _angle_range(hypotheses.elevation_deg[supported_photos, supports], 0, 90)
        view["roll_deg"] = _angle_range(hypotheses.roll_deg[supported_photos, supports], -180, 180)
    orientation_weights = {"upright": weights[0], "resting": weights[1:-1].sum(), "any": weights[-1]}
    part = {name: round(max(float(weight), _MIN_ORIENTATION_WEIGHT), 2) for name, weight in orientation_weights.items()}
    return ViewpointRanges(view=view, part=part)


def _support_hypotheses(body: Body, poses: Sequence[np.ndarray]) -> _SupportHypotheses:
    """The first support is upright. Of a symmetric part's equivalent poses, each hypothesis takes the likeliest."""
    part = body.mesh.part
    up_in_part = np.vstack([[0, 0, 1.0], body.resting_rotations[:, 2]])
    view_from_part = np.array([allocentric_rotation(pose, part.centre) for pose in poses])
    # The up direction, for a camera that is turned to the part. Each component is (photos, supports, symmetries).
    up_x, up_y, up_z = np.einsum("nij,sjk,wk->inws", view_from_part, part.few_symmetry_rotations, up_in_part)
    elevation_deg = np.degrees(np.arcsin(np.clip(-up_z, -1, 1)))
    roll_deg = np.degrees(np.arctan2(-up_x, -up_y))
    is_above_table = elevation_deg > _MIN_ELEVATION_DEG
    likelihood = np.exp(-0.5 * (roll_deg / _ROLL_DEVIATION_DEG) ** 2) * is_above_table

    best_symmetry = likelihood.argmax(axis=2, keepdims=True)

    def at_best_symmetry(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, best_symmetry, axis=2)[..., 0]

    return _SupportHypotheses(at_best_symmetry(elevation_deg), at_best_symmetry(roll_deg), at_best_symmetry(likelihood))


def _fit_mixture_weights(likelihoods: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Returns weights (components,) that sum to 1, from fixed likelihoods (photos, components)."""
    weights = initial
    for _ in range(_EM_ITERATIONS):
        joint = likelihoods * weights
        responsibilities = joint / joint.sum(axis=1, keepdims=True)
        weights = responsibilities.mean(axis=0)
    return weights


def _distance_range(part: Part, poses: Sequence[np.ndarray]) -> list[float]:
    """In diameters, and within the limits of `ViewRanges.distance`."""
    distances = [np.linalg.norm(transform(pose, part.centre)) / part.diameter for pose in poses]
    ends = np.quantile(distances, _RANGE_QUANTILES) * np.array([1 / _DISTANCE_MARGIN, _DISTANCE_MARGIN])
    return np.clip(ends, 1, 40).round(1).tolist()


def _angle_range(angles_deg: np.ndarray, minimum: float, maximum: float) -> list[float]:
    ends = np.quantile(angles_deg, _RANGE_QUANTILES) + np.array([-_ANGLE_MARGIN_DEG, _ANGLE_MARGIN_DEG])
    return np.clip(ends, minimum, maximum).round().tolist()
