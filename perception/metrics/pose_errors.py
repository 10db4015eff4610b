"""BOP's errors between an estimated and a true pose. Poses are `camera_from_part` (4, 4).

Where only errors below a `limit` matter, any that is surely above it is returned as inf. That saves most of the time
in a pile, where nearly every pair of an estimate and a label is far apart.
"""

from collections.abc import Callable
from math import inf

import numpy as np
from scipy.spatial import KDTree

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.symmetry import symmetric_poses

_MSPD_IMAGE_WIDTH = 640  # Pixels. MSPD is scaled to an image of this width.
_BOUNDING_VERTICES = 32


def add_error(estimate: np.ndarray, truth: np.ndarray, part: Part, limit: float = inf) -> float:
    """ADD: the mean distance between corresponding vertices, in diameters.

    For a symmetric part it is ADD-S, which takes the distance from each true vertex to the nearest estimated one.
    """
    estimated_points = transform(estimate, part.vertices)
    true_points = transform(truth, part.vertices)
    # The mean distance is at least that from one centroid to the other's hull, which is a diameter across.
    centroid_distance = np.linalg.norm(estimated_points.mean(axis=0) - true_points.mean(axis=0))
    if centroid_distance / part.diameter > 1 + limit:
        return inf
    if len(part.symmetries) > 1:
        distances, _ = KDTree(estimated_points).query(true_points)
    else:
        distances = np.linalg.norm(estimated_points - true_points, axis=1)
    return float(distances.mean() / part.diameter)


def mssd_error(estimate: np.ndarray, truth: np.ndarray, part: Part, limit: float = inf) -> float:
    """Maximum symmetry-aware surface distance: the largest vertex distance under the best symmetry, in diameters."""
    return _least_largest_distance(estimate, truth, part, lambda points: points / part.diameter, limit)


def mspd_error(estimate: np.ndarray, truth: np.ndarray, part: Part, camera: Camera, limit: float = inf) -> float:
    """Maximum symmetry-aware projection distance: the same in the image, in pixels of an image that is 640 wide."""
    scale = _MSPD_IMAGE_WIDTH / camera.width
    return _least_largest_distance(estimate, truth, part, lambda points: camera.project(points) * scale, limit)


def _least_largest_distance(
    estimate: np.ndarray, truth: np.ndarray, part: Part, measure: Callable[[np.ndarray], np.ndarray], limit: float
) -> float:
    """The minimum over the symmetries of the maximum over the vertices, in the space that `measure` maps points to.

    A few vertices give a lower bound for each symmetry, so most symmetries need no more.
    """
    symmetric_truths = symmetric_poses(part, truth, estimate)
    few_vertices = part.vertices[:: 1 + len(part.vertices) // _BOUNDING_VERTICES]
    few_true_points = few_vertices @ symmetric_truths[:, :3, :3].mT + symmetric_truths[:, None, :3, 3]
    offsets = measure(few_true_points) - measure(transform(estimate, few_vertices))
    lower_bounds = np.linalg.norm(offsets, axis=2).max(axis=1)
    if lower_bounds.min() > limit:
        return inf

    estimated = measure(transform(estimate, part.vertices))
    least = inf
    for index in np.argsort(lower_bounds):
        if lower_bounds[index] >= least:
            break
        true = measure(transform(symmetric_truths[index], part.vertices))
        least = min(least, float(np.linalg.norm(estimated - true, axis=1).max()))
    return least
