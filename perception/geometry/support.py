"""Rests a part on a known support plane, such as a table. That fixes its distance, which one camera measures worst.

A unit plane (4,) is (a, b, c, d) with a unit normal (a, b, c), so that ax + by + cz + d is the height above it.
"""

from collections.abc import Sequence

import numpy as np

from perception.errors import require
from perception.geometry.part import Part
from perception.geometry.poses import rigid, rotation_between, transform

_MAX_TILT = np.radians(10)  # By which a pose is rotated to reach a stable one.
_SEARCH_RADII = (1.2 * _MAX_TILT, _MAX_TILT / 4, _MAX_TILT / 20)  # Of the coarse-to-fine search for it.
_SEARCH_GRID_SIZE = 11
_TILT_PENALTY = 0.02  # Diameters of height for each radian. It keeps a round part from rolling.
_MAX_VERTICES = 5000  # The search subsamples a finer mesh.
_MAX_DISTANCE_CORRECTION = 0.12  # Of the distance. A part that is further off than this is not on the plane.
_DISTANCE_ERROR = 0.02  # Of the distance: the standard deviation of an encoder's estimate, on real photos.


def unit_plane(plane: Sequence[float] | np.ndarray) -> np.ndarray:
    """Scales (a, b, c, d) of ax + by + cz + d = 0, in the camera frame, to a unit plane with the camera above it."""
    values = np.asarray(plane, float)
    require(
        values.shape == (4,) and np.isfinite(values).all() and values[:3].any() and values[3] != 0,
        f"The plane is {list(plane)}. Give a, b, c and d of ax + by + cz + d = 0, in the camera's frame, in metres.",
    )
    return values * np.sign(values[3]) / np.linalg.norm(values[:3])


def _stable_up_direction(vertices: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Searches near the direction `up` (3,) for the one that leaves the part's centre lowest.

    Returns `up` itself if the part would topple by more than `_MAX_TILT`. The vertices (V, 3) are measured from the
    centre, in diameters, and everything is in the mesh's axes.
    """
    steps = np.linspace(-1, 1, _SEARCH_GRID_SIZE)
    grid_x, grid_y = np.meshgrid(steps, steps)
    grid = np.stack([grid_x, grid_y, np.zeros_like(grid_x)], axis=-1).reshape(-1, 3)
    best = up
    for radius in _SEARCH_RADII:
        mesh_from_grid = rotation_between(np.array([0, 0, 1.0]), best)
        candidates = best + (radius * grid) @ mesh_from_grid.T
        candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
        centre_heights = -(vertices @ candidates.T).min(axis=0)
        costs = centre_heights + _TILT_PENALTY * np.linalg.norm(candidates - up, axis=1)
        best = candidates[costs.argmin()]
    return best if best @ up > np.cos(_MAX_TILT) else up


def _stable_pose(plane: np.ndarray, part: Part, rotation: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the rotation near `rotation` at which the part rests on the plane, and `normal @ centre` when it does."""
    normal = plane[:3]
    vertices = (part.vertices - part.centre) / part.diameter
    subsampled = vertices[:: 1 + len(vertices) // _MAX_VERTICES]
    up = _stable_up_direction(subsampled, rotation.T @ normal)
    stable_rotation = rotation_between(rotation @ up, normal) @ rotation
    centre_height = -(vertices @ up).min() * part.diameter
    return stable_rotation, centre_height - plane[3]


def lay_on(plane: np.ndarray, part: Part, pose: np.ndarray) -> np.ndarray:
    """Tilts a pose (4, 4) to a stable one, and moves it along the normal on to a unit plane in the same frame."""
    normal = plane[:3]
    rotation, resting_level = _stable_pose(plane, part, pose[:3, :3])
    centre = transform(pose, part.centre)
    resting_centre = centre + normal * (resting_level - normal @ centre)
    return rigid(rotation, resting_centre - rotation @ part.centre)


def rest_on(plane: np.ndarray, part: Part, camera_from_part: np.ndarray, plane_error: float = 0.0) -> np.ndarray:
    """Tilts a pose to a stable one, and moves it along the line of sight on to a unit plane in the camera frame.

    A pose that is far from the plane is returned unchanged. `plane_error` is the standard deviation of the plane's
    height, in metres. A low camera magnifies it, so the plane's distance and the pose's own are averaged with
    inverse-variance weights.
    """
    normal = plane[:3]
    centre = transform(camera_from_part, part.centre)
    level = normal @ centre
    rotation, resting_level = _stable_pose(plane, part, camera_from_part[:3, :3])
    if abs(resting_level - level) >= _MAX_DISTANCE_CORRECTION * abs(level):
        return camera_from_part
    level_error = (_DISTANCE_ERROR * normal) @ centre
    plane_weight = 1 / (1 + (plane_error / level_error) ** 2)
    distance_scale = 1 + plane_weight * (resting_level / level - 1)
    return rigid(rotation, centre * distance_scale - rotation @ part.centre)
