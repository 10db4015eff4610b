"""Refines a pose against measured depth, which fixes the distance that one colour image constrains only weakly."""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.pnp import MIN_CORRESPONDENCES
from perception.geometry.poses import nearest_rotation, rigid, transform
from perception.runtime.pose.estimate import Correspondences

_ROBUST_SCALE = 0.04  # Of the Geman-McClure loss, in diameters.
_ITERATIONS = 10
_MIN_DEPTH_READINGS = 2 * MIN_CORRESPONDENCES


def _depth_along(rays: np.ndarray, depth: np.ndarray, camera: Camera) -> np.ndarray:
    """Reads the depth (N,) at the pixel nearest to each ray (N, 3). It is 0 outside the image."""
    x, y = np.rint(camera.project(rays)).astype(int).T
    inside = (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    readings = np.zeros(len(rays), depth.dtype)
    readings[inside] = depth[y[inside], x[inside]]
    return readings


def _align_points(source: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted Kabsch algorithm: returns the transform (4, 4) that best takes `source` (N, 3) to `target`."""
    source_centroid = np.average(source, axis=0, weights=weights)
    target_centroid = np.average(target, axis=0, weights=weights)
    covariance = ((target - target_centroid).T * weights) @ (source - source_centroid)
    rotation = nearest_rotation(covariance)
    return rigid(rotation, target_centroid - rotation @ source_centroid)


def fit_depth(
    depth: np.ndarray, camera: Camera, part: Part, camera_from_part: np.ndarray, correspondences: Correspondences
) -> np.ndarray:
    """Returns the pose (4, 4) that best aligns the correspondences' model points with the depth (H, W), in metres.

    The depth makes the correspondences 3D-3D, and these are aligned by iteratively reweighted least squares. With too
    few readings, the pose is returned unchanged.
    """
    rays = correspondences.view.rays(correspondences.pixels)
    readings = _depth_along(rays, depth, camera)
    has_depth = readings > 0
    if has_depth.sum() < _MIN_DEPTH_READINGS:
        return camera_from_part
    measured_points = (rays / rays[:, 2:] * readings[:, None])[has_depth]
    model_points = correspondences.points[has_depth]
    weights = correspondences.weights[has_depth]

    # The distance may be off by more than the robust scale, so start from the median offset.
    offset = np.median(measured_points - transform(camera_from_part, model_points), axis=0)
    pose = rigid(translation=offset) @ camera_from_part
    for _ in range(_ITERATIONS):
        squared_errors = np.square(transform(pose, model_points) - measured_points).sum(axis=1)
        robust_weights = weights / (1 + squared_errors / (_ROBUST_SCALE * part.diameter) ** 2) ** 2
        pose = _align_points(model_points, measured_points, robust_weights)
    return pose
