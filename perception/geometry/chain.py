"""Forward kinematics of a serial arm, for many joint vectors at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

SLIDE_UNIT = 0.05
"""Metres of a slide that count as a radian, wherever one setting serves every joint."""


@dataclass(frozen=True, eq=False)
class Chain:
    """All in the base frame, with every joint at zero."""

    anchors: np.ndarray
    """(J, 3) a point on each joint's axis."""
    axes: np.ndarray
    """(J, 3) unit vectors."""
    slides: np.ndarray
    """(J,) bool. The others are hinges."""
    base_from_end: np.ndarray

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        anchors, axes = (np.array(values[name], float).reshape(-1, 3) for name in ("anchors", "axes"))
        return cls(anchors, axes, np.array(values["slides"], bool), np.array(values["base_from_end"], float))

    def to_stored(self) -> dict[str, Any]:
        return {name: getattr(self, name).tolist() for name in self.__dataclass_fields__}

    @cached_property
    def twists(self) -> np.ndarray:
        """(J, 4, 4). A hinge moves what follows it by I + sin(q) T + (1 - cos(q)) T T, and a slide by I + q T."""
        twists = np.zeros((len(self.axes), 4, 4))
        twists[:, :3, :3] = np.cross(np.eye(3), self.axes[:, None]) * ~self.slides[:, None, None]
        twists[:, :3, 3] = np.where(self.slides[:, None], self.axes, np.cross(self.anchors, self.axes))
        return twists

    def _motions(self, joints: np.ndarray) -> list[np.ndarray]:
        """(N, 4, 4) for none of the joints, the first, the first two, and so on."""
        angles = joints.T[: len(self.axes), :, None, None]
        sines = np.where(self.slides[:, None, None, None], angles, np.sin(angles))
        twists = self.twists[:, None]
        motions = [np.tile(np.eye(4), (len(joints), 1, 1))]
        for own in np.eye(4) + sines * twists + (1 - np.cos(angles)) * (twists @ twists):
            motions.append(motions[-1] @ own)
        return motions

    def pose(self, joints: np.ndarray) -> np.ndarray:
        """`base_from_end` (N, 4, 4) for joints (N, J or more), in radians or metres."""
        return self._motions(joints)[-1] @ self.base_from_end

    def jacobian(self, joints: np.ndarray) -> np.ndarray:
        """(N, 6, J): the end's velocity and its spin, in the base frame, for a unit speed of each joint."""
        *before, last = self._motions(joints)
        moved, end = np.stack(before, axis=1), (last @ self.base_from_end)[:, None, :3, 3]
        axes = np.einsum("njab,jb->nja", moved[..., :3, :3], self.axes)
        anchors = np.einsum("njab,jb->nja", moved[..., :3, :3], self.anchors) + moved[..., :3, 3]
        slides = self.slides[:, None]
        return np.concatenate([np.where(slides, axes, np.cross(axes, end - anchors)), axes * ~slides], axis=2).mT
