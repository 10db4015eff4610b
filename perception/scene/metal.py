"""Chooses what in a scene is bare metal."""

from dataclasses import replace

import numpy as np

from perception.scene.assets import Assets
from perception.scene.description import Material, Scene

_COLOURLESS_METAL_PROB = 0.5
_METAL_CLUTTER_PROB = 0.5
_METAL_REFLECTANCE = (0.3, 0.95)
_BRASS_TINT = np.array([1.0, 0.75, 0.35])


def with_metal(scene: Scene, assets: Assets, metal_prob: float | None, rng: np.random.Generator) -> Scene:
    """Makes each kind of part metal with `PartRanges.metal_prob`.

    Beside a metal part, some of the clutter is metal too. Otherwise the network takes anything shiny for the part.
    """
    metals = {}
    for index, mesh in enumerate(assets.part_meshes):
        default_prob = _COLOURLESS_METAL_PROB if mesh.colours is None else 0
        prob = default_prob if metal_prob is None else metal_prob
        if prob and rng.random() < prob:
            metals[index] = _sample_metal(rng)
    if not metals:
        return scene

    for index in assets.clutter_indices:
        if assets.meshes[index].colours is None and rng.random() < _METAL_CLUTTER_PROB:
            metals[index] = _sample_metal(rng)
    instances = []
    for instance in scene.placed:
        if instance.mesh in metals:
            instance = replace(instance, material=metals[instance.mesh], keeps_own_colours=False)
        instances.append(instance)
    shapes = []
    for shape in scene.shapes:
        is_round = shape.kind not in ("plane", "box")  # A flat face mirrors one colour, and shows no metal.
        if is_round and rng.random() < _METAL_CLUTTER_PROB:
            shape = replace(shape, material=_sample_metal(rng))
        shapes.append(shape)
    return replace(scene, placed=instances, shapes=shapes)


def _sample_metal(rng: np.random.Generator) -> Material:
    """From dull to polished. Most are grey, as steel and aluminium are, and some lean towards brass."""
    yellowness = rng.random() ** 6
    colour = rng.uniform(*_METAL_REFLECTANCE) * (1 + yellowness * (_BRASS_TINT - 1))
    return Material(colour, specular=1.0, shininess=rng.random(), is_metal=True)
