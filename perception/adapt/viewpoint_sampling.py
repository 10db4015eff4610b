"""Favours the renders whose viewpoints the photos have, since training time is too short for all of them."""

from collections.abc import Sequence

import numpy as np

from perception.geometry.part import Part
from perception.geometry.poses import facing_rotation

_REACH = np.radians(35)


class Aim:
    """`poses` are `camera_from_part` in the photos. A render unlike any of them is kept with the chance `floor`."""

    def __init__(self, part: Part, poses: Sequence[np.ndarray], floor: float) -> None:
        self._seen = np.array(
            [facing_rotation(pose, part.centre) @ part.few_symmetry_rotations for pose in poses]
        ).reshape(-1, 9)
        self._centre, self._floor = part.centre, floor

    def chance(self, camera_from_part: np.ndarray) -> float:
        trace = (self._seen @ facing_rotation(camera_from_part, self._centre).ravel()).max()
        nearest = np.arccos(np.clip((trace - 1) / 2, -1, 1))
        return float(self._floor + (1 - self._floor) * np.exp(-((nearest / _REACH) ** 4)))
