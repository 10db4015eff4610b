"""One scene as plain values: the contract between the sampler and every render back end.

The world frame is in metres with z up, and the ground is the plane z = 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera

SOLIDS = ("box", "cylinder", "ellipsoid", "capsule")
"""The kinds of primitive shape that clutter is made of."""


class Sphere(NamedTuple):
    """A bounding sphere in the world frame."""

    centre: np.ndarray
    """(3,)."""
    radius: float


@dataclass(frozen=True)
class Material:
    colour: np.ndarray
    """(3,) RGB, which multiplies the texture."""
    texture: int | None = None
    """An index into `Assets.textures`."""
    repeat: float = 1.0
    """How many times the texture repeats across the shape."""
    specular: float = 0.0
    shininess: float = 0.5
    is_metal: bool = False
    """Whether it mirrors its surroundings, tinted by `colour`."""


@dataclass(frozen=True)
class Shape:
    """A primitive without labels: the ground, the backdrop, a bin's wall or a piece of clutter."""

    kind: str
    """One of SOLIDS, or "plane", whose normal is its z axis."""
    world_from_shape: np.ndarray
    """(4, 4)."""
    half_size: np.ndarray
    """(3,) metres. Cylinders and capsules run along z with radius x, and a capsule's z leaves out its caps."""
    material: Material


@dataclass(frozen=True)
class MeshInstance:
    """An instance of a mesh: a part, a link of the robot, or a piece of the user's clutter."""

    mesh: int
    """An index into `Assets.meshes`."""
    world_from_mesh: np.ndarray
    """(4, 4)."""
    material: Material
    keeps_own_colours: bool
    """Whether the mesh's vertex colours or texture are drawn, in place of the material's texture."""


@dataclass(frozen=True)
class Light:
    """A directional light."""

    direction: np.ndarray
    """(3,) the unit vector along which the light travels."""
    colour: np.ndarray
    """(3,) RGB intensity."""
    casts_shadow: bool


@dataclass(frozen=True)
class Scene:
    """Everything that a back end needs to render one image, besides the assets."""

    camera: Camera
    world_from_camera: np.ndarray
    """(4, 4), with OpenCV's camera axes."""
    placed: list[MeshInstance]
    """The part that the camera is aimed at, then any other parts, and then the meshes that get no labels."""
    shapes: list[Shape]
    lights: list[Light]
    ambient: np.ndarray
    """(3,) RGB intensity."""
    dome: tuple[float, float] = (0.0, 0.0)
    """For a back end that shapes the ambient light with an HDR environment map.

    The first number, from 0 up to 1, chooses the map. The second is its rotation about z, in radians.
    """
    ambient_occlusion: float = 0.0
    """Its strength from 0 to 1, for a back end that has none of its own."""
    samples: int = 1
    """Rays for each pixel, for a back end that has no antialiasing of its own."""


@dataclass(frozen=True)
class Capacity:
    """Upper bounds on what a job's scenes hold, so that a renderer can allocate its objects once."""

    width: int
    height: int
    """This and `width` are the image's, in pixels."""
    solids: int
    """The number of shapes of each kind in SOLIDS."""
    lights: int
    mesh_slots: tuple[int, ...] = (0,)
    """One slot for each mesh instance that a scene may hold, as an index into `Assets.meshes`.

    The slots of one mesh are consecutive.
    """

    def assign_slots(self, scene: Scene) -> list[int]:
        """Assigns each of `scene.placed` a slot, as an index into `mesh_slots`."""
        meshes = [placed.mesh for placed in scene.placed]
        slots = []
        for index, mesh in enumerate(meshes):
            earlier_instances = meshes[:index].count(mesh)
            slots.append(self.mesh_slots.index(mesh) + earlier_instances)
        return slots
