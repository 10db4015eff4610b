"""The rigid bodies that a task adds to a workcell, as they are simulated, drawn and stored. Lengths are in metres."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from perception.formats.model_metadata import StoredObject
from perception.formats.models import decode_mesh, encode_mesh
from perception.geometry.part import Mesh
from perception.geometry.poses import transform
from perception.scene.description import Sphere


@dataclass(frozen=True, eq=False)
class WorkcellObject:
    name: str
    mesh: Mesh
    """What is drawn, in the object's frame."""
    pieces: list[np.ndarray]
    """The vertices (C, 3) of each convex piece that collides, in the object's frame. A mere mark has none."""
    base_from_object: np.ndarray
    """(4, 4) where it starts. The origin is on the table, and the z axis is up."""
    mass: float | None
    """In kilograms, or None for a fixed object."""
    position_error: float
    """Each episode moves it by up to this much along x and along y."""

    @classmethod
    def from_stored(cls, values: StoredObject) -> Self:
        return cls(
            name=values["name"],
            mesh=decode_mesh(values["mesh"]),
            pieces=[np.array(piece) for piece in values["pieces"]],
            base_from_object=np.array(values["base_from_object"]),
            mass=values["mass"],
            position_error=values["position_error"],
        )

    def to_stored(self) -> StoredObject:
        return {
            "name": self.name,
            "mesh": encode_mesh(self.mesh),
            "pieces": [piece.tolist() for piece in self.pieces],
            "base_from_object": self.base_from_object.tolist(),
            "mass": self.mass,
            "position_error": self.position_error,
        }

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, 3) the low and the high corner of its bounding box, in its own frame."""
        vertices = self.mesh.part.vertices
        return np.array([vertices.min(axis=0), vertices.max(axis=0)])

    @property
    def height(self) -> float:
        """Of its top above the table."""
        return float(self.bounds[1, 2])

    @property
    def sphere(self) -> Sphere:
        """Holds it at the start of any episode, in the base frame."""
        radius = float(np.linalg.norm(np.ptp(self.bounds, axis=0))) / 2 + self.position_error
        return Sphere(transform(self.base_from_object, self.mesh.part.centre), radius)

    def gaps_to(self, positions: np.ndarray) -> np.ndarray:
        """The distance (N,) from points (N, 2) of the table to wherever its footprint may start."""
        in_object = (positions - self.base_from_object[:2, 3]) @ self.base_from_object[:2, :2]
        nearest = in_object.clip(self.bounds[0, :2], self.bounds[1, :2])
        return np.linalg.norm(in_object - nearest, axis=1) - self.position_error
