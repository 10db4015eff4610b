"""Favours the renders whose viewpoints occur in the photos, since training is too short to learn all viewpoints."""

from collections.abc import Sequence

import numpy as np

from perception.geometry.part import Part
from perception.geometry.poses import allocentric_rotation

_KERNEL_WIDTH = np.radians(35)


class ViewpointSampler:
    """Rejection sampling of renders, by the angle to the nearest viewpoint in the photos.

    Args:
        poses: The `camera_from_part` (4, 4) in each photo.
        min_prob: The probability of keeping a render that is unlike all of them.
    """

    def __init__(self, part: Part, poses: Sequence[np.ndarray], min_prob: float) -> None:
        rotations = [allocentric_rotation(pose, part.centre) @ part.few_symmetry_rotations for pose in poses]
        self._flat_rotations = np.array(rotations).reshape(-1, 9)
        self._centre = part.centre
        self._min_prob = min_prob

    def keep_prob(self, camera_from_part: np.ndarray) -> float:
        rotation = allocentric_rotation(camera_from_part, self._centre)
        largest_trace = (self._flat_rotations @ rotation.ravel()).max()  # Of the relative rotations.
        nearest_angle = np.arccos(np.clip((largest_trace - 1) / 2, -1, 1))
        similarity = np.exp(-((nearest_angle / _KERNEL_WIDTH) ** 4))
        return float(self._min_prob + (1 - self._min_prob) * similarity)
