"""The shape of the user's part, in its mesh's own origin and axes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from perception.geometry.poses import rigid, rotation_between, rotation_from_vector

_STEPS_PER_TURN = 315  # BOP's sampling: no vertex moves more than 1% of the diameter in a step.
_FEW_TWINS = 36
_FEW_FACES, _CUBES = 8000, 48  # Cubes along a diameter.


@dataclass(frozen=True, eq=False)
class Part:
    vertices: np.ndarray
    """(V, 3) metres."""
    faces: np.ndarray
    """(F, 3) vertex indices, anticlockwise seen from outside."""
    diameter: float
    """The largest distance between two vertices, metres."""
    object_id: int = 1
    discrete_symmetries: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 4)))
    """(S, 4, 4) transforms that leave the part looking the same, without the identity."""
    symmetry_axes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2, 3)))
    """(A, 2, 3): the direction of each axis of revolution, and a point on it."""

    @cached_property
    def centre(self) -> np.ndarray:
        """(3,) middle of the bounding box. The mesh's origin can be anywhere."""
        return (self.vertices.min(axis=0) + self.vertices.max(axis=0)) / 2

    @cached_property
    def symmetries(self) -> np.ndarray:
        """(N, 4, 4) every symmetry, the identity first and revolutions sampled."""
        turns = [np.eye(4)]
        for axis, point in self.symmetry_axes:
            for step in range(1, _STEPS_PER_TURN):
                rotation = rotation_from_vector(axis / np.linalg.norm(axis) * 2 * np.pi * step / _STEPS_PER_TURN)
                turns.append(rigid(rotation, point - rotation @ point))
        return np.array([turn @ flip for flip in [np.eye(4), *self.discrete_symmetries] for turn in turns])

    @cached_property
    def few_symmetry_rotations(self) -> np.ndarray:
        """(N, 3, 3) the symmetries' rotations, thinned evenly to a few dozen."""
        return self.symmetries[:: -(-len(self.symmetries) // _FEW_TWINS), :3, :3]

    @cached_property
    def coarse(self) -> Self:
        """With the vertices in each small cube merged, so that drawing it is quick whatever the mesh's size."""
        if len(self.faces) <= _FEW_FACES:
            return self
        cubes = ((self.vertices - self.vertices.min(axis=0)) * _CUBES / self.diameter).astype(int)
        keys = np.ravel_multi_index(tuple(cubes.T), cubes.max(axis=0) + 1)
        _, merged, counts = np.unique(keys, return_inverse=True, return_counts=True)
        vertices = np.stack([np.bincount(merged, values) for values in self.vertices.T], axis=1) / counts[:, None]
        faces = merged[self.faces]
        return replace(self, vertices=vertices, faces=faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)])

    def random_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, 3) points drawn uniformly from the surface."""
        corners = self.vertices[self.faces]
        areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1)
        chosen = rng.choice(len(areas), count, p=areas / areas.sum())
        return np.einsum("nc,ncd->nd", rng.dirichlet(np.ones(3), count), corners[chosen])

    def surface_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, 3) points spread evenly over the surface, by farthest-point sampling."""
        pool = self.random_points(30 * count, rng)
        points = np.empty((count, 3))
        gaps = np.full(len(pool), np.inf)
        for index in range(count):
            points[index] = pool[gaps.argmax()]
            gaps = np.minimum(gaps, np.square(pool - points[index]).sum(axis=1))
        return points

    def arrays(self) -> dict[str, Any]:
        """Keyword arguments that rebuild this part, for storing inside a model."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass(frozen=True, eq=False)
class Mesh:
    """A part and its look. With neither colours nor a texture, the look is left to the sampler."""

    part: Part
    colours: np.ndarray | None = None
    """(V, 3) uint8 RGB."""
    texture: np.ndarray | None = None
    """(H, W, 3) uint8 RGB. Drawn in place of `colours`."""
    uv: np.ndarray | None = None
    """(V, 2) texture coordinates, (0, 0) at the top left."""
    up: str = "z"
    """The axis that points up when the part stands upright: x, y or z, or one of those after a minus."""

    @property
    def upright(self) -> np.ndarray:
        """(3, 3) `world_from_part` of the part standing upright."""
        axis = np.eye(3)["xyz".index(self.up[-1])] * (-1 if self.up[0] == "-" else 1)
        return rotation_between(axis, np.array([0, 0, 1.0]))
