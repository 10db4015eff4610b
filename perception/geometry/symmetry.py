"""Poses and matches of a symmetric part, which have twins that no image can tell apart."""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, orbit

# Seen upright from half way up. Twins swap where they are equally far from this, which is then rarely a common view.
_REFERENCE = invert(orbit(np.zeros(3), 1.0, 0.4, np.pi / 4))[:3, :3]


def canonical_pose(part: Part, camera_from_part: np.ndarray, image_from_camera: np.ndarray) -> np.ndarray:
    """The one twin of a pose that training teaches, so that equal images get equal labels.

    `image_from_camera` (3, 3) is the turn that augmentation gave the image.
    """
    twins = camera_from_part @ part.symmetries
    return twins[np.einsum("ij,nij->n", image_from_camera.T @ _REFERENCE, twins[:, :3, :3]).argmax()]


def _moved(transforms: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(S, N, 3) from (S, 4, 4) and (N, 3)."""
    return points @ transforms[:, :3, :3].transpose(0, 2, 1) + transforms[:, None, :3, 3]


def resolve_symmetric_points(
    part: Part, points: np.ndarray, pixels: np.ndarray, camera_from_part: np.ndarray, camera: Camera
) -> np.ndarray:
    """One view's matched points (N, 3), each replaced by the twin that lands nearest its pixel under the pose.

    A turn about an axis of revolution is chosen once for all, or any point could slide to any pixel on its ring.
    """
    if len(part.symmetries) == 1 or not len(points):
        return points

    def misses(transforms: np.ndarray) -> np.ndarray:
        return np.linalg.norm(camera.project(_moved(camera_from_part @ transforms, points)) - pixels, axis=-1)

    best = part.symmetries[np.median(misses(part.symmetries), axis=1).argmin()]
    options = best @ np.array([np.eye(4), *part.discrete_symmetries])
    return _moved(options, points)[misses(options).argmin(axis=0), np.arange(len(points))]


def pose_gap(part: Part, probes: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """How far apart two poses put points (N, 3) on average, across the line of sight, in diameters."""
    here, twins = _moved(first[None], probes), _moved(second @ part.symmetries, probes)
    reach = np.linalg.norm(here, axis=-1, keepdims=True)
    across = twins * (reach / np.linalg.norm(twins, axis=-1, keepdims=True)) - here
    return float(np.linalg.norm(across, axis=-1).mean(axis=1).min() / part.diameter)
