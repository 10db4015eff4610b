"""Poses and correspondences of a symmetric part.

The symmetric poses of a pose `a_from_part` are `a_from_part @ part.symmetries`. No image can tell them apart.
"""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, orbit, rigid, transform

# The upright part, seen from 45 degrees above. The canonical pose jumps where two symmetric poses are equally far from
# this rotation, which is then rarely a common viewpoint.
_CANONICAL_ROTATION = invert(orbit(np.zeros(3), distance=1.0, azimuth=0.4, elevation=np.pi / 4))[:3, :3]


def nearest_symmetric_pose(part: Part, pose: np.ndarray, reference_rotation: np.ndarray) -> np.ndarray:
    """Returns the symmetric pose (4, 4) of `pose` whose rotation is nearest to `reference_rotation` (3, 3)."""
    if part.is_ball:
        centre = part.symmetry_axes[0, 1]
        return rigid(reference_rotation, transform(pose, centre) - reference_rotation @ centre)
    candidates = pose @ part.symmetries
    # The trace of A.T @ B is 1 + 2 cos(angle between A and B).
    traces = np.einsum("nij,ij->n", candidates[:, :3, :3], reference_rotation)
    return candidates[traces.argmax()]


def symmetric_poses(part: Part, pose: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Returns (S, 4, 4) the symmetric poses of `pose` that could be the nearest to `other` (4, 4)."""
    return nearest_symmetric_pose(part, pose, other[:3, :3])[None] if part.is_ball else pose @ part.symmetries


def canonical_pose(part: Part, camera_from_part: np.ndarray, image_from_camera: np.ndarray) -> np.ndarray:
    """Returns the one symmetric pose that training uses as the label, so that equal images get equal labels.

    `image_from_camera` (3, 3) is the rotation that augmentation applied to the image.
    """
    return nearest_symmetric_pose(part, camera_from_part, image_from_camera.T @ _CANONICAL_ROTATION)


def _transform_by_each(transforms: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies each of the transforms (S, 4, 4) to all points (N, 3), which gives (S, N, 3)."""
    return points @ transforms[:, :3, :3].transpose(0, 2, 1) + transforms[:, None, :3, 3]


def resolve_symmetric_points(
    part: Part, points: np.ndarray, pixels: np.ndarray, camera_from_part: np.ndarray, camera: Camera
) -> np.ndarray:
    """Makes one crop's correspondences agree with a pose, as far as the part's symmetries allow.

    Each of the model points (N, 3) is replaced by its symmetric equivalent that projects nearest to its pixel (N, 2).
    The rotation about an axis of revolution is chosen once for all points, since otherwise any point could slide to
    any pixel on its circle.
    """
    if len(part.symmetries) == 1 or not len(points):
        return points

    def reprojection_errors(symmetries: np.ndarray) -> np.ndarray:
        """(S, N) pixels, for symmetries (S, 4, 4)."""
        camera_points = _transform_by_each(camera_from_part @ symmetries, points)
        return np.linalg.norm(camera.project(camera_points) - pixels, axis=-1)

    median_errors = np.median(reprojection_errors(part.symmetries), axis=1)
    best_overall = part.symmetries[median_errors.argmin()]
    candidates = best_overall @ np.array([np.eye(4), *part.discrete_symmetries])
    best_per_point = reprojection_errors(candidates).argmin(axis=0)
    return _transform_by_each(candidates, points)[best_per_point, np.arange(len(points))]


def lateral_pose_distance(part: Part, surface_samples: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Measures how far two poses `camera_from_part` differ across the line of sight, in part diameters.

    It is the mean distance between the `surface_samples` (N, 3) under each pose, for the best symmetry.
    Errors in distance from the camera do not count.
    """
    first_points = _transform_by_each(first[None], surface_samples)
    second_points = _transform_by_each(symmetric_poses(part, second, first), surface_samples)
    first_ranges = np.linalg.norm(first_points, axis=-1, keepdims=True)
    second_ranges = np.linalg.norm(second_points, axis=-1, keepdims=True)
    lateral_offsets = second_points * (first_ranges / second_ranges) - first_points
    return float(np.linalg.norm(lateral_offsets, axis=-1).mean(axis=1).min() / part.diameter)
