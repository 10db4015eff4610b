"""Rigid transforms as (4, 4) arrays in metres. `a_from_b` takes points in frame b to frame a."""

import cv2
import numpy as np


def rigid(rotation: np.ndarray | None = None, translation: np.ndarray | None = None) -> np.ndarray:
    pose = np.eye(4)
    if rotation is not None:
        pose[:3, :3] = rotation
    if translation is not None:
        pose[:3, 3] = translation
    return pose


def invert(a_from_b: np.ndarray) -> np.ndarray:
    rotation = a_from_b[:3, :3].T
    return rigid(rotation, -rotation @ a_from_b[:3, 3])


def transform(a_from_b: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (..., 3) in frame b to frame a."""
    return points @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def rotation_from_vector(vector: np.ndarray) -> np.ndarray:
    """(3, 3) from an axis (3,) whose length is the angle in radians."""
    return cv2.Rodrigues(np.asarray(vector, float))[0]


def rotation_about_z(angle: float) -> np.ndarray:
    return rotation_from_vector(np.array([0, 0, angle]))


def rotation_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The smallest rotation (3, 3) that turns direction `start` to direction `end`."""
    (a, b, c), (x, y, z) = start.tolist(), end.tolist()  # np.cross takes ten times as long.
    axis = np.array([b * z - c * y, c * x - a * z, a * y - b * x], float)
    angle = np.arctan2(np.linalg.norm(axis), np.dot(start, end))
    if np.linalg.norm(axis) < 1e-12:
        axis = np.cross(start, np.eye(3)[np.argmin(np.abs(start))])
    return rotation_from_vector(axis / np.linalg.norm(axis) * angle)


def nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right


def random_rotation(rng: np.random.Generator) -> np.ndarray:
    """Uniform over all rotations."""
    quaternion = rng.normal(size=4)
    sine = np.linalg.norm(quaternion[1:])
    return rotation_from_vector(quaternion[1:] / sine * 2 * np.arctan2(sine, quaternion[0]))


def direction(azimuth: float, elevation: float) -> np.ndarray:
    """A unit vector (3,) in a z-up frame."""
    return np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])


def orbit(target: np.ndarray, distance: float, azimuth: float, elevation: float, roll: float = 0.0) -> np.ndarray:
    """`world_from_camera` of a camera that looks at `target` in a z-up world."""
    forward = -direction(azimuth, elevation)
    right = direction(azimuth + np.pi / 2, 0.0)
    rotation = np.stack([right, np.cross(forward, right), forward], axis=1)
    return rigid(rotation @ rotation_about_z(roll), target - distance * forward)


def facing_rotation(camera_from_part: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """(3, 3) `view_from_part`, for a camera turned towards the part's point `centre` (3,)."""
    return rotation_between(transform(camera_from_part, centre), np.array([0, 0, 1.0])) @ camera_from_part[:3, :3]
