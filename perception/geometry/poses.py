"""Rigid transforms as (4, 4) arrays in metres, and rotations as (3, 3). `a_from_b` takes points in frame b to a."""

import cv2
import numpy as np


def rigid(rotation: np.ndarray | None = None, translation: np.ndarray | None = None) -> np.ndarray:
    """Builds a transform from a rotation (3, 3) and a translation (3,). Each defaults to the identity."""
    pose = np.eye(4)
    if rotation is not None:
        pose[:3, :3] = rotation
    if translation is not None:
        pose[:3, 3] = translation
    return pose


def invert(a_from_b: np.ndarray) -> np.ndarray:
    """Returns `b_from_a`."""
    rotation = a_from_b[:3, :3].T
    return rigid(rotation, -rotation @ a_from_b[:3, 3])


def transform(a_from_b: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Takes points (..., 3) in frame b to frame a."""
    return points @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def rotation_from_vector(vector: np.ndarray) -> np.ndarray:
    """Converts an axis (3,) whose length is the angle in radians to a rotation matrix."""
    rotation, _ = cv2.Rodrigues(np.asarray(vector, float))
    return rotation


def quaternion_xyzw(rotation: np.ndarray) -> np.ndarray:
    """Converts a rotation (3, 3) to a unit quaternion (4,) in ROS's order: x, y, z, w. Its w is not negative."""
    # Bar-Itzhack's method: the quaternion is this matrix's dominant eigenvector, with no special case at half a turn.
    trace = np.trace(rotation)
    skew = rotation - rotation.T
    matrix = np.empty((4, 4))
    matrix[:3, :3] = rotation + rotation.T - trace * np.eye(3)
    matrix[:3, 3] = matrix[3, :3] = (skew[2, 1], skew[0, 2], skew[1, 0])
    matrix[3, 3] = trace
    quaternion = np.linalg.eigh(matrix)[1][:, -1]
    return -quaternion if quaternion[3] < 0 else quaternion


def rotation_about_z(angle: float) -> np.ndarray:
    return rotation_from_vector(np.array([0, 0, angle]))


def rotation_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Returns the smallest rotation that takes the direction `start` (3,) to `end` (3,). Their lengths are ignored."""
    # The cross product is written out, because np.cross takes ten times as long.
    x0, y0, z0 = start.tolist()
    x1, y1, z1 = end.tolist()
    axis = np.array([y0 * z1 - z0 * y1, z0 * x1 - x0 * z1, x0 * y1 - y0 * x1], float)
    angle = np.arctan2(np.linalg.norm(axis), np.dot(start, end))
    if np.linalg.norm(axis) < 1e-12:  # The two are parallel or opposite, so any perpendicular axis will do.
        axis = np.cross(start, np.eye(3)[np.argmin(np.abs(start))])
    return rotation_from_vector(axis / np.linalg.norm(axis) * angle)


def nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """Projects a matrix (3, 3) on to the rotations, by the SVD (orthogonal Procrustes)."""
    u, _, vt = np.linalg.svd(matrix)
    return u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt


def random_rotation(rng: np.random.Generator) -> np.ndarray:
    """Draws uniformly from all rotations."""
    quaternion = rng.normal(size=4)
    vector_norm = np.linalg.norm(quaternion[1:])
    axis = quaternion[1:] / vector_norm
    half_angle = np.arctan2(vector_norm, quaternion[0])
    return rotation_from_vector(axis * 2 * half_angle)


def direction(azimuth: float, elevation: float) -> np.ndarray:
    """Returns a unit vector (3,) in a z-up frame, from angles in radians."""
    return np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])


def orbit(target: np.ndarray, distance: float, azimuth: float, elevation: float, roll: float = 0.0) -> np.ndarray:
    """Returns `world_from_camera` for a camera that faces `target` (3,) in a z-up world.

    The azimuth and the elevation are those of the camera as seen from the target, in radians.
    """
    forward = -direction(azimuth, elevation)
    right = direction(azimuth + np.pi / 2, 0.0)
    down = np.cross(forward, right)
    rotation = np.stack([right, down, forward], axis=1)
    return rigid(rotation @ rotation_about_z(roll), target - distance * forward)


def allocentric_rotation(camera_from_part: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Returns the allocentric rotation (3, 3): the part's, in a camera turned to face its point `centre` (3,)."""
    view_from_camera = rotation_between(transform(camera_from_part, centre), np.array([0, 0, 1.0]))
    return view_from_camera @ camera_from_part[:3, :3]
