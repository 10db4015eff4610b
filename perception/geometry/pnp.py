"""A pose from weighted matches between surface points and pixels, many of them wrong."""

from dataclasses import dataclass

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_from_vector, transform

MIN_CORRESPONDENCES = 8


@dataclass(frozen=True)
class Residuals:
    """Each asks that a point's image move some way along one direction."""

    points: np.ndarray
    """(N, 3) in the camera frame."""
    directions: np.ndarray
    """(N, 2) unit vectors in the image."""
    distances: np.ndarray
    """(N,) pixels."""
    weights: np.ndarray


def solve_pose(
    points: np.ndarray, pixels: np.ndarray, weights: np.ndarray, camera: Camera, tolerance: float
) -> np.ndarray | None:
    """`camera_from_part` from points (N, 3), pixels (N, 2) and weights (N,), or None if none fits.

    `tolerance` is the error in pixels up to which a match counts as right. The camera is undistorted.
    """
    if len(points) < MIN_CORRESPONDENCES:
        return None
    # Solving about the points' own middle keeps a mesh with a far origin well conditioned.
    middle = points.mean(axis=0)
    best = np.argsort(-weights)[: max(2 * MIN_CORRESPONDENCES, len(points) * 2 // 3)]
    found, rotation, translation, _ = cv2.solvePnPRansac(
        (points[best] - middle).astype(float),
        pixels[best].astype(float),
        camera.matrix,
        None,
        iterationsCount=100,
        reprojectionError=tolerance,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not found or not np.isfinite([rotation, translation]).all():
        return None
    start = rigid(rotation_from_vector(rotation), translation[:, 0]) @ rigid(translation=-middle)
    return refine_pose(start, points, pixels, weights, camera, tolerance)


def reprojection_residuals(
    moved: np.ndarray, pixels: np.ndarray, weights: np.ndarray, camera: Camera, tolerance: float
) -> Residuals:
    """Two for each point (N, 3) in the camera frame, towards its pixel, weighted by a Cauchy loss."""
    residuals = pixels - camera.project(moved)
    trust = weights / (1 + np.square(residuals) @ np.ones(2) / (0.6 * tolerance) ** 2)
    return Residuals(moved.repeat(2, axis=0), np.tile(np.eye(2), (len(moved), 1)), residuals.ravel(), trust.repeat(2))


def gauss_newton_step(camera: Camera, *groups: Residuals) -> np.ndarray:
    """(4, 4) in the camera frame: one Gauss-Newton step towards meeting all the pulls."""
    points, directions, distances, weights = (
        np.concatenate([getattr(pulls, name) for pulls in groups]) for name in Residuals.__dataclass_fields__
    )
    x, y, z = coordinates = np.ascontiguousarray(points.T)
    by_x, by_y = directions[:, 0] * camera.fx / z, directions[:, 1] * camera.fy / z
    by_z, pivot = -(by_x * x + by_y * y) / z, coordinates.mean(axis=1)
    x, y, z = coordinates - pivot[:, None]
    jacobian = np.array([y * by_z - z * by_y, z * by_x - x * by_z, x * by_y - y * by_x, by_x, by_y, by_z])
    weighted = jacobian * weights
    step = np.linalg.lstsq(weighted @ jacobian.T, weighted @ distances, rcond=None)[0]
    turn = rotation_from_vector(step[:3])
    return rigid(turn, pivot - turn @ pivot + step[3:])


def refine_pose(
    start: np.ndarray, points: np.ndarray, pixels: np.ndarray, weights: np.ndarray, camera: Camera, tolerance: float
) -> np.ndarray | None:
    """Minimises the reprojection error. None if the part ends behind the camera."""
    pose = start
    for _ in range(12):
        moved = transform(pose, points)
        if moved[:, 2].min() <= 0:
            return None
        motion = gauss_newton_step(camera, reprojection_residuals(moved, pixels, weights, camera, tolerance))
        pose = motion @ pose
        if np.abs(motion - np.eye(4)).max() < 1e-4:
            break
    return pose if transform(pose, points)[:, 2].min() > 0 else None
