"""A known table under the part. It fixes the distance, which is what one camera measures worst."""

from collections.abc import Sequence

import numpy as np

from perception.errors import require
from perception.geometry.part import Part
from perception.geometry.poses import rigid, rotation_between, transform

_MAX_TILT = np.radians(10)
_MAX_SLIDE = 0.12  # Of the distance. A part that is further off than this is not on the plane.
_DISTANCE_ERROR = 0.02  # Of the distance: the standard deviation of an encoder's, on real photos.
_MAX_VERTICES = 5000


def unit_plane(plane: Sequence[float] | np.ndarray) -> np.ndarray:
    """(a, b, c, d) of ax + by + cz + d = 0, scaled so that the left side is the height on the camera's side."""
    values = np.asarray(plane, float)
    require(
        values.shape == (4,) and np.isfinite(values).all() and values[:3].any() and values[3] != 0,
        f"The plane is {list(plane)}. Give a, b, c and d of ax + by + cz + d = 0, in the camera's frame, in metres.",
    )
    return values * np.sign(values[3]) / np.linalg.norm(values[:3])


def _settled_up(spokes: np.ndarray, up: np.ndarray) -> np.ndarray:
    """The direction near `up` (3,) that leaves the centre lowest, or `up` itself if the part would topple further."""
    best, steps = up, np.linspace(-1, 1, 11)
    grid = np.stack([*np.meshgrid(steps, steps), np.zeros((11, 11))], axis=-1).reshape(-1, 3)
    for reach in (1.2 * _MAX_TILT, _MAX_TILT / 4, _MAX_TILT / 20):
        options = best + reach * grid @ rotation_between(np.array([0, 0, 1.0]), best).T
        options /= np.linalg.norm(options, axis=1, keepdims=True)
        # The slight pull towards `up` keeps a round part from rolling.
        heights = -(spokes @ options.T).min(axis=0) + 0.02 * np.linalg.norm(options - up, axis=1)
        best = options[heights.argmin()]
    return best if best @ up > np.cos(_MAX_TILT) else up


def _settled(plane: np.ndarray, part: Part, rotation: np.ndarray) -> tuple[np.ndarray, float]:
    """The rotation that puts a face on the plane, and how far along the plane's normal the centre then is."""
    normal = plane[:3]
    spokes = (part.vertices - part.centre) / part.diameter
    up = _settled_up(spokes[:: 1 + len(spokes) // _MAX_VERTICES], rotation.T @ normal)
    return rotation_between(rotation @ up, normal) @ rotation, -(spokes @ up).min() * part.diameter - plane[3]


def lay_on(plane: np.ndarray, part: Part, pose: np.ndarray) -> np.ndarray:
    """The pose settled on a face, and moved straight on to a plane whose normal is a unit vector."""
    (rotation, drop), centre = _settled(plane, part, pose[:3, :3]), transform(pose, part.centre)
    return rigid(rotation, centre + plane[:3] * (drop - plane[:3] @ centre) - rotation @ part.centre)


def rest_on(plane: np.ndarray, part: Part, camera_from_part: np.ndarray, plane_error: float = 0.0) -> np.ndarray:
    """The pose settled on a face and slid along the line of sight on to a `unit_plane`, if it was near it.

    `plane_error` is the standard deviation of the plane's height, in metres. A low camera magnifies it, so the pose
    slides only by the share that the plane's distance deserves against its own.
    """
    normal, centre = plane[:3], transform(camera_from_part, part.centre)
    rotation, drop = _settled(plane, part, camera_from_part[:3, :3])
    if abs(drop - normal @ centre) >= _MAX_SLIDE * abs(normal @ centre):
        return camera_from_part
    share = 1 / (1 + (plane_error / (_DISTANCE_ERROR * normal @ centre)) ** 2)
    return rigid(rotation, centre * (1 + share * (drop / (normal @ centre) - 1)) - rotation @ part.centre)
