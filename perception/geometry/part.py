"""The shape and appearance of the user's part, in its mesh's own origin and axes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypedDict

import numpy as np

from perception.geometry.poses import rigid, rotation_between, rotation_from_vector

_STEPS_PER_REVOLUTION = 315  # BOP's sampling: no vertex moves more than 1% of the diameter in a step.
_MAX_FEW_SYMMETRIES = 36
_MAX_FACES_WITHOUT_COARSENING = 8000
_VOXELS_PER_DIAMETER = 48
_CANDIDATES_PER_SURFACE_POINT = 30  # For farthest-point sampling.


class PartFields(TypedDict):
    """The keyword arguments of `Part`, under which models and checkpoints store it."""

    vertices: np.ndarray
    faces: np.ndarray
    diameter: float
    object_id: int
    discrete_symmetries: np.ndarray
    symmetry_axes: np.ndarray


@dataclass(frozen=True, eq=False)
class Part:
    """A rigid object's triangle mesh and its symmetries."""

    vertices: np.ndarray
    """(V, 3) metres."""
    faces: np.ndarray
    """(F, 3) vertex indices, anticlockwise seen from outside."""
    diameter: float
    """The largest distance between two vertices, in metres."""
    object_id: int = 1
    discrete_symmetries: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 4)))
    """(S, 4, 4) the transforms that leave the part's appearance unchanged, without the identity."""
    symmetry_axes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2, 3)))
    """(A, 2, 3) the direction of each axis of revolution, and a point on it."""

    @cached_property
    def centre(self) -> np.ndarray:
        """The middle (3,) of the bounding box. The mesh's origin can be anywhere."""
        return (self.vertices.min(axis=0) + self.vertices.max(axis=0)) / 2

    @property
    def is_ball(self) -> bool:
        """Whether any rotation leaves it unchanged. `symmetries` then has only those about `symmetry_axes`."""
        return len(self.symmetry_axes) > 1

    @cached_property
    def symmetries(self) -> np.ndarray:
        """Every symmetry (N, 4, 4), with the identity first. Continuous symmetries are sampled."""
        continuous = [np.eye(4)]
        for axis, point in self.symmetry_axes:
            full_revolution = axis / np.linalg.norm(axis) * 2 * np.pi
            for step in range(1, _STEPS_PER_REVOLUTION):
                rotation = rotation_from_vector(full_revolution * step / _STEPS_PER_REVOLUTION)
                continuous.append(rigid(rotation, point - rotation @ point))
        discrete = [np.eye(4), *self.discrete_symmetries]
        return np.array([revolution @ symmetry for symmetry in discrete for revolution in continuous])

    @cached_property
    def few_symmetry_rotations(self) -> np.ndarray:
        """The symmetries' rotations (N, 3, 3), subsampled evenly to a few dozen."""
        step = math.ceil(len(self.symmetries) / _MAX_FEW_SYMMETRIES)
        return self.symmetries[::step, :3, :3]

    @cached_property
    def coarse(self) -> Self:
        """The part simplified by vertex clustering, so that it renders quickly however fine the mesh is."""
        if len(self.faces) <= _MAX_FACES_WITHOUT_COARSENING:
            return self
        voxels = ((self.vertices - self.vertices.min(axis=0)) * _VOXELS_PER_DIAMETER / self.diameter).astype(int)
        voxel_ids = np.ravel_multi_index(tuple(voxels.T), voxels.max(axis=0) + 1)
        _, cluster_of_vertex, cluster_sizes = np.unique(voxel_ids, return_inverse=True, return_counts=True)
        sums = np.stack([np.bincount(cluster_of_vertex, coordinate) for coordinate in self.vertices.T], axis=1)
        faces = cluster_of_vertex[self.faces]
        has_three_corners = (faces != np.roll(faces, 1, axis=1)).all(axis=1)
        return replace(self, vertices=sums / cluster_sizes[:, None], faces=faces[has_three_corners])

    def random_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws points (count, 3) uniformly from the surface."""
        corners = self.vertices[self.faces]
        areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1)
        chosen_faces = rng.choice(len(areas), count, p=areas / areas.sum())
        barycentric = rng.dirichlet(np.ones(3), count)
        return np.einsum("nc,ncd->nd", barycentric, corners[chosen_faces])

    def surface_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Spreads points (count, 3) evenly over the surface, by farthest-point sampling."""
        candidates = self.random_points(_CANDIDATES_PER_SURFACE_POINT * count, rng)
        points = np.empty((count, 3))
        squared_distances = np.full(len(candidates), np.inf)  # To the nearest point chosen so far.
        for index in range(count):
            points[index] = candidates[squared_distances.argmax()]
            squared_distances = np.minimum(squared_distances, np.square(candidates - points[index]).sum(axis=1))
        return points

    def arrays(self) -> PartFields:
        """Returns the keyword arguments that rebuild this part, for storing inside a model."""
        return PartFields(
            vertices=self.vertices,
            faces=self.faces,
            diameter=self.diameter,
            object_id=self.object_id,
            discrete_symmetries=self.discrete_symmetries,
            symmetry_axes=self.symmetry_axes,
        )


@dataclass(frozen=True, eq=False)
class Mesh:
    """A part with its appearance. If it has neither colours nor a texture, the scene sampler randomizes them."""

    part: Part
    colours: np.ndarray | None = None
    """(V, 3) uint8 RGB."""
    texture: np.ndarray | None = None
    """(H, W, 3) uint8 RGB. It takes precedence over `colours`."""
    uv: np.ndarray | None = None
    """(V, 2) texture coordinates, with (0, 0) at the top left."""
    up: str = "z"
    """The axis that points up when the part stands upright: x, y, z, -x, -y or -z."""

    @property
    def upright(self) -> np.ndarray:
        """The rotation `world_from_part` (3, 3) of the part standing upright in a z-up world."""
        sign = -1 if self.up[0] == "-" else 1
        axis = np.eye(3)["xyz".index(self.up[-1])] * sign
        return rotation_between(axis, np.array([0, 0, 1.0]))
