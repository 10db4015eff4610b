"""Perspective-n-Point: a pose from weighted 2D-3D correspondences, many of which are outliers.

RANSAC gives a first pose, which iteratively reweighted Gauss-Newton refines under a Cauchy loss.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_from_vector, transform

MIN_CORRESPONDENCES = 8

_RANSAC_ITERATIONS = 100
_CAUCHY_SCALE = 0.6  # The reprojection error that halves a weight, over the inlier threshold.
_MAX_REFINEMENT_STEPS = 12
_CONVERGED_STEP = 1e-4  # Radians and metres.


@dataclass(frozen=True)
class Residuals:
    """Scalar residuals in the image. Each says how far a point's projection should move along one direction."""

    points: np.ndarray
    """(N, 3) metres, in the camera frame."""
    directions: np.ndarray
    """(N, 2) unit vectors in the image."""
    distances: np.ndarray
    """(N,) signed pixels along the directions."""
    weights: np.ndarray
    """(N,) the weight of each squared residual."""


@dataclass(frozen=True)
class Linearized:
    """`Residuals` with their gradients. They no longer refer to a camera, so those of several can be combined."""

    points: np.ndarray
    """(3, N) metres."""
    gradients: np.ndarray
    """(3, N) of each projection along its direction, with respect to the point, in pixels per metre."""
    distances: np.ndarray
    weights: np.ndarray

    def transformed(self, new_from_old: np.ndarray) -> "Linearized":
        """Returns the same residuals in another frame."""
        rotation = new_from_old[:3, :3]
        return replace(self, points=rotation @ self.points + new_from_old[:3, 3:], gradients=rotation @ self.gradients)


def solve_pose(
    points: np.ndarray, pixels: np.ndarray, weights: np.ndarray, camera: Camera, inlier_threshold: float
) -> np.ndarray | None:
    """Estimates `camera_from_part` (4, 4) by PnP-RANSAC and refinement. Returns None if no pose fits.

    Args:
        points: (N, 3) model points, in the mesh's frame.
        pixels: (N, 2) where the image shows them.
        weights: (N,) the confidence in each correspondence.
        camera: Intrinsics without distortion.
        inlier_threshold: The largest reprojection error of an inlier, in pixels.
    """
    if len(points) < MIN_CORRESPONDENCES:
        return None
    # Solving about the centroid keeps the problem well conditioned for a mesh whose origin is far away.
    centroid = points.mean(axis=0)
    ransac_count = max(2 * MIN_CORRESPONDENCES, len(points) * 2 // 3)
    most_confident = np.argsort(-weights)[:ransac_count]
    solved, rotation_vector, translation, _ = cv2.solvePnPRansac(
        (points[most_confident] - centroid).astype(float),
        pixels[most_confident].astype(float),
        camera.matrix,
        None,
        iterationsCount=_RANSAC_ITERATIONS,
        reprojectionError=inlier_threshold,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not solved or not np.isfinite([rotation_vector, translation]).all():
        return None
    camera_from_centroid = rigid(rotation_from_vector(rotation_vector), translation[:, 0])
    initial_pose = camera_from_centroid @ rigid(translation=-centroid)
    return refine_pose(initial_pose, points, pixels, weights, camera, inlier_threshold)


def refine_pose(
    initial_pose: np.ndarray,
    points: np.ndarray,
    pixels: np.ndarray,
    weights: np.ndarray,
    camera: Camera,
    inlier_threshold: float,
) -> np.ndarray | None:
    """Minimizes the robust reprojection error, starting from `initial_pose`. The other arguments are `solve_pose`'s.

    Returns None if any point comes to lie behind the camera.
    """
    pose = initial_pose
    for _ in range(_MAX_REFINEMENT_STEPS):
        camera_points = transform(pose, points)
        if camera_points[:, 2].min() <= 0:
            return None
        residuals = reprojection_residuals(camera_points, pixels, weights, camera, inlier_threshold)
        update = gauss_newton_step(linearize(camera, residuals))
        pose = update @ pose
        if np.abs(update - np.eye(4)).max() < _CONVERGED_STEP:
            break
    in_front = transform(pose, points)[:, 2].min() > 0
    return pose if in_front else None


def reprojection_residuals(
    camera_points: np.ndarray, pixels: np.ndarray, weights: np.ndarray, camera: Camera, inlier_threshold: float
) -> Residuals:
    """Returns an x and a y residual, with Cauchy weights, for each point (N, 3) in the camera frame."""
    errors = pixels - camera.project(camera_points)
    squared_errors = np.square(errors) @ np.ones(2)  # Faster than a sum along a short last axis.
    robust_weights = weights / (1 + squared_errors / (_CAUCHY_SCALE * inlier_threshold) ** 2)
    return Residuals(
        points=camera_points.repeat(2, axis=0),
        directions=np.tile(np.eye(2), (len(camera_points), 1)),
        distances=errors.ravel(),
        weights=robust_weights.repeat(2),
    )


def linearize(camera: Camera, *groups: Residuals) -> Linearized:
    """Turns residuals in a camera's image into residuals along directions in its frame."""
    points = np.concatenate([group.points for group in groups])
    directions = np.concatenate([group.directions for group in groups])
    coordinates = np.ascontiguousarray(points.T)
    x, y, z = coordinates
    grad_x = directions[:, 0] * camera.fx / z
    grad_y = directions[:, 1] * camera.fy / z
    grad_z = -(grad_x * x + grad_y * y) / z
    return Linearized(
        points=coordinates,
        gradients=np.array([grad_x, grad_y, grad_z]),
        distances=np.concatenate([group.distances for group in groups]),
        weights=np.concatenate([group.weights for group in groups]),
    )


def gauss_newton_step(*groups: Linearized) -> np.ndarray:
    """Takes one Gauss-Newton step on all the residuals. Returns the update (4, 4), to be applied as `update @ pose`.

    The six parameters are a rotation vector about the points' centroid and a translation, both in the points' frame.
    """
    points = np.concatenate([group.points for group in groups], axis=1)
    grad_x, grad_y, grad_z = np.concatenate([group.gradients for group in groups], axis=1)
    distances = np.concatenate([group.distances for group in groups])
    weights = np.concatenate([group.weights for group in groups])

    # The Jacobian (6, N). Its rows for the rotation are the cross product of the lever arm and the gradient.
    centroid = points.mean(axis=1)
    lever_x, lever_y, lever_z = points - centroid[:, None]
    jacobian = np.array(
        [
            lever_y * grad_z - lever_z * grad_y,
            lever_z * grad_x - lever_x * grad_z,
            lever_x * grad_y - lever_y * grad_x,
            grad_x,
            grad_y,
            grad_z,
        ]
    )

    # The normal equations. Least squares also copes with a direction that the residuals do not constrain.
    weighted_jacobian = jacobian * weights
    step = np.linalg.lstsq(weighted_jacobian @ jacobian.T, weighted_jacobian @ distances, rcond=None)[0]
    rotation = rotation_from_vector(step[:3])
    return rigid(rotation, centroid - rotation @ centroid + step[3:])
