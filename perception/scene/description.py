"""One scene as plain values: the contract between the sampler and every back end.

The world is in metres with z up, and the ground is the plane z = 0.
"""

from dataclasses import dataclass

import numpy as np

from perception.geometry.camera import Camera

SOLIDS = ("box", "cylinder", "ellipsoid", "capsule")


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
    world_from_part: np.ndarray | None
    """None when the part is absent."""
    part_material: Material
    keeps_own_colours: bool
    """Whether the mesh's colours stand in for the material's texture."""
    shapes: list[Shape]
    lights: list[Light]
    ambient: np.ndarray
    """(3,) RGB intensity."""
    dome: tuple[float, float] = (0.0, 0.0)
    """For a back end that shapes the ambient light with an HDR image: which one, from 0 up to 1, and its turn."""
