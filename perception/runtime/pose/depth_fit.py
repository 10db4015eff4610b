"""Refines a pose against measured depth, which fixes the distance that one colour image constrains only weakly."""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.pnp import MIN_CORRESPONDENCES
from perception.geometry.poses import nearest_rotation, rigid, transform
from perception.runtime.pose.estimate import Correspondences

_ROBUST_SCALE = 0.04  # Of the Geman-McClure loss, in diameters.
_ITERATIONS = 10
MIN_DEPTH_READINGS = 2 * MIN_CORRESPONDENCES


def depth_at(pixels: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Reads the depth (H, W) nearest to each of the pixels (..., 2). It is 0 outside the image."""
    x, y = np.moveaxis(np.rint(pixels).astype(int), -1, 0)
    height, width = depth.shape
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    readings = np.zeros(x.shape, depth.dtype)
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
) -> np.ndarray | None:
    """Returns the pose (4, 4) that best aligns the correspondences' model points with the depth (H, W), in metres.

    The depth makes the correspondences 3D-3D, and these are aligned by iteratively reweighted least squares. With too
    few readings, it returns None.
    """
    rays = correspondences.view.rays(correspondences.pixels)
    readings = depth_at(camera.project(rays), depth)
    has_depth = readings > 0
    if has_depth.sum() < MIN_DEPTH_READINGS:
        return None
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


def combine_fits(part: Part, colour_fit: np.ndarray, depth_fit: np.ndarray) -> np.ndarray:
    """Returns the pose (4, 4) with the colour fit's direction, the depth fit's distance, and their mean rotation.

    A real depth image is registered to a few pixels at best, and its edges are ragged, so colour places the part better
    across the line of sight.
    """
    colour_centre = transform(colour_fit, part.centre)
    distance = np.linalg.norm(transform(depth_fit, part.centre))
    centre = colour_centre * distance / np.linalg.norm(colour_centre)
    rotation = nearest_rotation(colour_fit[:3, :3] + depth_fit[:3, :3])
    return rigid(rotation, centre - rotation @ part.centre)
