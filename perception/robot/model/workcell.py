"""The work cell: the arm, the table, where the part may lie, and the camera that watches it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from perception.formats.configs import build, to_stored
from perception.formats.model_metadata import StoredWorkcell
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.geometry.part import Mesh, Part
from perception.robot.config import WorkcellConfig
from perception.robot.model.arm import Arm
from perception.robot.model.convex import corners, volume
from perception.scene.assets import Body, make_body
from perception.scene.config import PartRanges
from perception.scene.layout import lying_pose

DEFAULT_CAMERA = Camera(480, 360, 452.0, 451.0, 243.5, 176.0)
MIN_JAW_CLEARANCE = 0.006
"""Metres by which the jaws must open wider than the part."""
_DENSITY = 400.0


def narrowest_widths(body: Body) -> np.ndarray:
    """(R,) seen from above, in each way that the part rests."""
    angles = np.radians(np.arange(0, 180, 2))
    directions = np.stack([np.cos(angles), np.sin(angles), 0 * angles])
    return np.ptp(body.outline @ body.resting_rotations.mT @ directions, axis=1).min(axis=1)


@dataclass(frozen=True, eq=False)
class Workcell:
    config: WorkcellConfig
    arm: Arm
    mesh: Mesh
    camera: Camera
    mount_from_camera: np.ndarray
    """The camera's pose in the base frame, or in that of the link that carries it."""
    region: np.ndarray
    """(2, 2) the low and high corners, x and y in the base frame, between which the part's centre lies."""
    home: np.ndarray
    """(J,)"""
    pieces: list[np.ndarray]
    """The part's convex pieces, from its centre. Empty where the task does not touch it."""

    @classmethod
    def from_stored(cls, values: StoredWorkcell, mesh: Mesh, source: str) -> Self:
        config, camera = build(WorkcellConfig, values["config"], source), build(Camera, values["camera"], source)
        arrays, pieces = (
            [np.array(values["mount_from_camera"]), np.array(values["region"]), np.array(values["home"])],
            [np.array(it) for it in values["pieces"]],
        )
        return cls(config, Arm.from_stored(values["arm"]), mesh, camera, arrays[0], arrays[1], arrays[2], pieces)

    def to_stored(self) -> StoredWorkcell:
        """All but the mesh."""
        return {
            "config": to_stored(self.config),
            "arm": self.arm.to_stored(),
            "camera": to_stored(self.camera),
            "mount_from_camera": self.mount_from_camera.tolist(),
            "region": self.region.tolist(),
            "home": self.home.tolist(),
            "pieces": [piece.tolist() for piece in self.pieces],
        }

    @property
    def part(self) -> Part:
        return self.mesh.part

    @property
    def table(self) -> float:
        return self.config.table_height

    @property
    def known_table(self) -> float | None:
        """Its height, where poses are set on it."""
        return self.table if self.config.uses_table else None

    @cached_property
    def spokes(self) -> np.ndarray:
        """(C, 3) from the part's centre to its outermost points."""
        return corners(self.part.vertices - self.part.centre)

    @cached_property
    def part_mass(self) -> float:
        return self.config.part_mass or _DENSITY * sum(map(volume, self.pieces))

    @cached_property
    def carrier(self) -> Chain | None:
        """To the link that carries the camera."""
        return self.arm.chain_to(self.config.mount.link)

    def base_from_mount(self, joints: np.ndarray) -> np.ndarray:
        """(N, 4, 4) for joints (N, J)."""
        return self.carrier.pose(joints) if self.carrier else np.tile(np.eye(4), (len(joints), 1, 1))

    def base_from_camera(self, joints: np.ndarray) -> np.ndarray:
        """(4, 4) for joints (J,)."""
        return self.base_from_mount(joints[None])[0] @ self.mount_from_camera

    @cached_property
    def body(self) -> Body:
        """With only the resting poses that fit between the jaws, if there are jaws."""
        body = make_body(self.mesh)
        if self.arm.jaws is None:
            return body
        fits = narrowest_widths(body) <= self.arm.jaws.gaps[-1] - MIN_JAW_CLEARANCE
        chances = body.resting_chances[fits]
        return replace(body, resting_rotations=body.resting_rotations[fits], resting_chances=chances / chances.sum())

    def place_part(self, rng: np.random.Generator, position: np.ndarray | None = None) -> np.ndarray:
        """A random `base_from_part`. A part that can be touched lies only in ways in which it stays put."""
        upright = 0.0 if self.pieces else 0.5
        ranges = PartRanges(upright=upright, resting=1 - upright, any=0.0, tilt_deg=(0.0, 0.0))
        pose = lying_pose(self.body, ranges, rng.uniform(*self.region) if position is None else position, rng)
        pose[2, 3] += self.table
        return pose
