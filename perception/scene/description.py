"""One scene as plain values: the contract between the sampler and every back end.

The world is in metres with z up, and the ground is the plane z = 0.
"""

from dataclasses import dataclass

import numpy as np

from perception.geometry.camera import Camera

SOLIDS = ("box", "cylinder", "ellipsoid", "capsule")
Sphere = tuple[np.ndarray, float]
"""A centre (3,) and a radius."""


@dataclass(frozen=True)
class Material:
    colour: np.ndarray
    """(3,) RGB, which multiplies the texture."""
    texture: int | None = None
    """An index into the assets' textures."""
    repeat: float = 1.0
    """Repeats of the texture across the shape."""
    specular: float = 0.0
    shininess: float = 0.5


@dataclass(frozen=True)
class Shape:
    kind: str
    """One of SOLIDS, or "plane", which faces along its z axis."""
    world_from_shape: np.ndarray
    half_size: np.ndarray
    """(3,). Cylinders and capsules run along z with radius x; a capsule's z leaves out its caps."""
    material: Material


@dataclass(frozen=True)
class Placed:
    """A part, or a link of the robot."""

    mesh: int
    """An index into the assets' meshes."""
    world_from_mesh: np.ndarray
    material: Material
    keeps_own_colours: bool
    """Whether the mesh's colours stand in for the material's texture."""


@dataclass(frozen=True)
class Light:
    direction: np.ndarray
    """(3,) unit vector along which the light travels."""
    colour: np.ndarray
    """(3,) RGB intensity."""
    casts_shadow: bool


@dataclass(frozen=True)
class Scene:
    camera: Camera
    world_from_camera: np.ndarray
    placed: list[Placed]
    """The part that the camera frames, any others, and then the robot's links."""
    shapes: list[Shape]
    lights: list[Light]
    ambient: np.ndarray
    """(3,) RGB intensity."""
    dome: tuple[float, float] = (0.0, 0.0)
    """For a back end that shapes the ambient light with an HDR image: which one, from 0 up to 1, and its turn."""


@dataclass(frozen=True)
class Capacity:
    """The most that a job's scenes hold. A renderer makes room for it once."""

    width: int
    height: int
    solids: int
    """Shapes of each kind."""
    lights: int
    seats: tuple[int, ...] = (0,)
    """The mesh of each copy that a scene may place."""

    def seat(self, scene: Scene) -> list[int]:
        """An index into `seats` for each placed mesh."""
        meshes = [placed.mesh for placed in scene.placed]
        return [self.seats.index(mesh) + meshes[:at].count(mesh) for at, mesh in enumerate(meshes)]
