"""Refines a pose against measured depth, which fixes the distance that one image only hints at."""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.pnp import MIN_CORRESPONDENCES
from perception.geometry.poses import nearest_rotation, rigid, transform
from perception.runtime.pose.contour import Correspondences

_TOLERANCE = 0.04  # Diameters.
_ROUNDS = 10


def fit_depth(
    depth: np.ndarray, camera: Camera, part: Part, camera_from_part: np.ndarray, matches: Correspondences
) -> np.ndarray:
    """The pose that best lays the matched points on the depth image (H, W), in metres."""
    rays = matches.view.rays(matches.pixels)
    x, y = np.rint(camera.project(rays)).astype(int).T
    inside = (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    readings = np.where(inside, depth[y * inside, x * inside], 0)
    usable = readings > 0
    if usable.sum() < 2 * MIN_CORRESPONDENCES:
        return camera_from_part
    points, measured = matches.points[usable], (rays / rays[:, 2:] * readings[:, None])[usable]
    shift = np.median(measured - transform(camera_from_part, points), axis=0)
    pose = rigid(translation=shift) @ camera_from_part
    for _ in range(_ROUNDS):
        misses = np.square(transform(pose, points) - measured).sum(axis=1) / (_TOLERANCE * part.diameter) ** 2
        weights = matches.weights[usable] / (1 + misses) ** 2
        source, target = (np.average(side, axis=0, weights=weights) for side in (points, measured))
        rotation = nearest_rotation((measured - target).T * weights @ (points - source))
        pose = rigid(rotation, target - rotation @ source)
    return pose
