"""Forward kinematics of a serial arm as a product of exponentials, for many joint vectors at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

SLIDE_UNIT = 0.05
"""Metres of a sliding (prismatic) joint that count as one radian, wherever one setting serves every joint."""


@dataclass(frozen=True, eq=False)
class Chain:
    """A kinematic chain, described in the base frame with every joint at zero."""

    anchors: np.ndarray
    """(J, 3) a point on each joint's axis, in metres."""
    axes: np.ndarray
    """(J, 3) unit vectors."""
    slides: np.ndarray
    """(J,) whether each joint slides. The others are hinges."""
    base_from_end: np.ndarray
    """(4, 4) the pose of the chain's end."""

    @classmethod
    def from_stored(cls, values: dict[str, list]) -> Self:
        """The inverse of `to_stored`."""
        return cls(
            anchors=np.array(values["anchors"], float).reshape(-1, 3),
            axes=np.array(values["axes"], float).reshape(-1, 3),
            slides=np.array(values["slides"], bool),
            base_from_end=np.array(values["base_from_end"], float),
        )

    def to_stored(self) -> dict[str, list]:
        """Returns each field as nested lists, for JSON."""
        return {name: getattr(self, name).tolist() for name in self.__dataclass_fields__}

    @cached_property
    def twists(self) -> np.ndarray:
        """Each joint's twist as a matrix T, (J, 4, 4).

        At position q, a hinge moves the links after it by I + sin(q) T + (1 - cos(q)) T T, and a slide by I + q T.
        """
        skew_axes = np.cross(np.eye(3), self.axes[:, None])
        is_hinge = ~self.slides
        twists = np.zeros((len(self.axes), 4, 4))
        twists[:, :3, :3] = skew_axes * is_hinge[:, None, None]
        twists[:, :3, 3] = np.where(self.slides[:, None], self.axes, np.cross(self.anchors, self.axes))
        return twists

    def cumulative_motions(self, joints: np.ndarray) -> list[np.ndarray]:
        """Returns J + 1 transforms (N, 4, 4): the motion due to no joint, the first, the first two, and so on."""
        positions = joints.T[: len(self.axes), :, None, None]
        first_order = np.where(self.slides[:, None, None, None], positions, np.sin(positions))
        twists = self.twists[:, None]
        joint_motions = np.eye(4) + first_order * twists + (1 - np.cos(positions)) * (twists @ twists)
        motions = [np.tile(np.eye(4), (len(joints), 1, 1))]
        for joint_motion in joint_motions:
            motions.append(motions[-1] @ joint_motion)
        return motions

    def pose(self, joints: np.ndarray) -> np.ndarray:
        """Returns `base_from_end` (N, 4, 4) for joint positions (N, J or more), in radians or metres."""
        return self.cumulative_motions(joints)[-1] @ self.base_from_end

    def jacobian(self, joints: np.ndarray) -> np.ndarray:
        """Returns the geometric Jacobian (N, 6, J) in the base frame: the end's linear, then its angular velocity."""
        motions = self.cumulative_motions(joints)
        before_joint = np.stack(motions[:-1], axis=1)
        end_position = (motions[-1] @ self.base_from_end)[:, None, :3, 3]
        rotations = before_joint[..., :3, :3]
        axes = np.einsum("njab,jb->nja", rotations, self.axes)
        anchors = np.einsum("njab,jb->nja", rotations, self.anchors) + before_joint[..., :3, 3]
        slides = self.slides[:, None]
        linear = np.where(slides, axes, np.cross(axes, end_position - anchors))
        angular = axes * ~slides
        return np.concatenate([linear, angular], axis=2).mT
