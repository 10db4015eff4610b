"""One pose from several calibrated cameras. Their baseline fixes the distance, which each alone measures worst."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, nearest_rotation, rigid, transform
from perception.geometry.symmetry import nearest_symmetric_pose
from perception.runtime.pose.contour import ContourFit, fit_contours
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import MIN_CONFIDENCE, PoseEstimator

# The standard deviations of one camera's estimate of the part's centre.
_LATERAL_STD = 0.05  # Diameters. It allows for errors of calibration.
_RELATIVE_DISTANCE_STD = 0.04
_MAX_SQUARED_MAHALANOBIS = 25.0  # Between two estimates of one part.
_MAX_ROTATION_DIFFERENCE = np.radians(35)


@dataclass(frozen=True)
class CameraView:
    """One calibrated camera's frame."""

    frame: np.ndarray
    """(H, W, 3) uint8 RGB."""
    camera: Camera
    world_from_camera: np.ndarray
    """(4, 4) metres, in any frame that the cameras share."""
    depth: np.ndarray | None = None
    """(H, W) float metres along z, aligned to the frame."""


@dataclass(frozen=True)
class JointEstimate:
    """The pose on which the cameras agree."""

    world_from_part: np.ndarray
    """(4, 4) metres."""
    confidence: float
    """That of the most confident camera."""
    estimates: list[Estimate | None]
    """The joint pose in each camera's frame, or None for a camera that did not detect the part there."""


class _Observation(NamedTuple):
    view_index: int
    estimate: Estimate
    world_from_part: np.ndarray
    centre: np.ndarray
    """(3,) of the part, in the world frame."""
    covariance: np.ndarray
    """(3, 3) of that."""


def estimate_joint_pose(
    estimator: PoseEstimator, views: Sequence[CameraView], min_confidence: float = MIN_CONFIDENCE
) -> JointEstimate | None:
    """Estimates the pose of the estimator's part from frames of one moment. Returns None if no camera detects it.

    A camera whose own estimate disagrees with the others' is left out.
    """
    estimates = [estimator.estimate_pose(view.frame, view.camera, min_confidence, depth=view.depth) for view in views]
    return join_estimates(estimator, views, estimates)


def join_estimates(
    estimator: PoseEstimator, views: Sequence[CameraView], own_estimates: Sequence[Estimate | None]
) -> JointEstimate | None:
    """The rest of `estimate_joint_pose`, once each view has its own estimate or None."""
    part = estimator.part
    observations = []
    for index, (view, estimate) in enumerate(zip(views, own_estimates, strict=True)):
        _check_pose(view.world_from_camera, index)
        if estimate is not None:
            observations.append(_observe(index, view, estimate, part))
    if not observations:
        return None

    groups = [_agreeing_with(seed, observations, part) for seed in observations]
    group = max(groups, key=lambda group: sum(member.estimate.confidence for member in group))
    confidence = max(member.estimate.confidence for member in group)
    camera_from_worlds = [invert(view.world_from_camera) for view in views]

    world_from_part = _fuse(group, part)
    if len(group) > 1 and estimator.input_spec.inputs != "depth":
        fits = [ContourFit(views[member.view_index].frame, part, member.estimate) for member in group]
        world_from_part = fit_contours(
            fits, [camera_from_worlds[member.view_index] for member in group], world_from_part
        )

    estimates: list[Estimate | None] = [None] * len(views)
    for member in group:
        camera_from_part = camera_from_worlds[member.view_index] @ world_from_part
        estimates[member.view_index] = replace(member.estimate, camera_from_part=camera_from_part)
    return JointEstimate(world_from_part, confidence, estimates)


def _check_pose(pose: np.ndarray, index: int) -> None:
    is_matrix = np.shape(pose) == (4, 4) and np.isfinite(pose).all()
    require(
        is_matrix and np.allclose(pose, rigid(nearest_rotation(pose[:3, :3]), pose[:3, 3]), atol=1e-2),
        f"world_from_camera of view {index} is not a pose. Give a 4 x 4 rigid transform, in metres.",
    )


def _observe(index: int, view: CameraView, estimate: Estimate, part: Part) -> _Observation:
    world_from_part = view.world_from_camera @ estimate.camera_from_part
    centre = transform(world_from_part, part.centre)
    line_of_sight_std = _RELATIVE_DISTANCE_STD * (centre - view.world_from_camera[:3, 3])
    covariance = (_LATERAL_STD * part.diameter) ** 2 * np.eye(3) + np.outer(line_of_sight_std, line_of_sight_std)
    return _Observation(index, estimate, world_from_part, centre, covariance)


def _agreeing_with(seed: _Observation, observations: Sequence[_Observation], part: Part) -> list[_Observation]:
    aligned = [_with_symmetry_of(seed, observation, part) for observation in observations]
    return [observation for observation in aligned if _agree(seed, observation)]


def _agree(first: _Observation, second: _Observation) -> bool:
    offset = second.centre - first.centre
    squared_mahalanobis = offset @ np.linalg.solve(first.covariance + second.covariance, offset)
    cosine = (np.sum(first.world_from_part[:3, :3] * second.world_from_part[:3, :3]) - 1) / 2
    return bool(squared_mahalanobis < _MAX_SQUARED_MAHALANOBIS and cosine > np.cos(_MAX_ROTATION_DIFFERENCE))


def _with_symmetry_of(reference: _Observation, observation: _Observation, part: Part) -> _Observation:
    """Each camera may have chosen another symmetric pose. This moves one, with its correspondences, to the nearest."""
    world_from_part = nearest_symmetric_pose(part, observation.world_from_part, reference.world_from_part[:3, :3])
    new_from_old = invert(world_from_part) @ observation.world_from_part
    correspondences = observation.estimate.correspondences
    moved = replace(correspondences, points=transform(new_from_old, correspondences.points))
    return observation._replace(
        estimate=replace(observation.estimate, correspondences=moved),
        world_from_part=world_from_part,
        centre=transform(world_from_part, part.centre),
    )


def _fuse(group: Sequence[_Observation], part: Part) -> np.ndarray:
    """Returns `world_from_part` (4, 4), with the triangulated centre and the mean rotation."""
    precisions = np.linalg.inv([member.covariance for member in group])
    weighted_centres = [precision @ member.centre for precision, member in zip(precisions, group, strict=True)]
    centre = np.linalg.solve(precisions.sum(axis=0), np.sum(weighted_centres, axis=0))
    rotation = nearest_rotation(np.sum([member.world_from_part[:3, :3] for member in group], axis=0))
    return rigid(rotation, centre - rotation @ part.centre)
