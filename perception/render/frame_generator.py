"""Joins the scene sampler to a renderer, so that frame numbers go in and labelled frames come out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from perception.formats.bop import Frame
from perception.formats.cameras import read_camera
from perception.geometry.part import Mesh
from perception.render.config import RenderConfig
from perception.render.random_streams import FRAME_STREAM, PILE_STREAM, TEXTURE_STREAM
from perception.scene.assets import Assets, load_mesh, make_assets, with_unique_ids
from perception.scene.clutter_meshes import load_clutter
from perception.scene.description import Scene
from perception.scene.robot import load_robot
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures


class Renderer(Protocol):
    """Draws scene descriptions."""

    batch: int
    """How many scenes it prefers to get in one call."""

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        """Returns one labelled frame for each scene, in order."""


def load_assets(config: RenderConfig) -> Assets:
    """Reads or generates what all of a job's scenes share: the meshes, the textures, the robot and the camera."""
    first_mesh, *other_meshes = load_part_meshes(config)
    textures = make_textures(config.scene.materials, np.random.default_rng([config.seed, TEXTURE_STREAM]))
    assets = make_assets(first_mesh, textures, other_meshes)
    robot = load_robot(config.robot) if config.robot else None
    camera = read_camera(config.camera) if config.camera else None
    clutter = load_clutter(config.clutter_meshes, config.units, assets.bodies)
    return replace(assets, robot=robot, camera=camera, clutter=clutter)


def load_part_meshes(config: RenderConfig) -> list[Mesh]:
    """The parts' meshes, each with its own object id. A declared id and symmetry axes apply to the first only."""
    meshes = [load_mesh(config.mesh, config.units, config.object_id, config.symmetry)]
    symmetry_of_others = "none" if config.symmetry == "none" else "auto"
    for path in config.more_meshes:
        meshes.append(load_mesh(path, config.units, None, symmetry_of_others))
    if config.up:
        meshes = [replace(mesh, up=config.up) for mesh in meshes]
    return with_unique_ids(meshes)


def pile_seed(number: int, config: RenderConfig) -> tuple[int, int, int]:
    return config.seed, PILE_STREAM, number // config.scene.bin.views


def sample_scene(number: int, config: RenderConfig, sampler: Sampler) -> Scene:
    """Samples the scene of frame `number`, which does not depend on any other frame.

    With two appearances, an odd frame has the geometry of the frame before it, in other materials and lights.
    """
    geometry_number = number - number % config.appearances
    rng = np.random.default_rng([config.seed, FRAME_STREAM, geometry_number])
    scene = sampler.sample(rng, pile_seed(geometry_number, config))
    if number == geometry_number:
        return scene
    return sampler.resample_appearance(scene, np.random.default_rng([config.seed, FRAME_STREAM, number]))


def batches(numbers: range, size: int) -> Iterator[range]:
    """Divides frame numbers at the multiples of `size`, so that frames that are drawn together stay together."""
    for start in range(numbers.start - numbers.start % size, numbers.stop, size):
        yield range(max(start, numbers.start), min(start + size, numbers.stop))


class FrameGenerator:
    """Samples and draws frames by number. Without a `renderer`, it draws with MuJoCo Warp."""

    def __init__(self, config: RenderConfig, assets: Assets, renderer: Renderer | None = None) -> None:
        self._config = config
        self._sampler = Sampler(config.scene, assets)
        if renderer is None:
            from perception.render.warp_renderer import WarpRenderer

            renderer = WarpRenderer(assets, self._sampler.capacity)
        self._renderer = renderer
        self.batch = renderer.batch

    def frames(self, numbers: range) -> Iterator[Frame]:
        for start in range(0, len(numbers), self.batch):
            batch_numbers = numbers[start : start + self.batch]
            scenes = [sample_scene(number, self._config, self._sampler) for number in batch_numbers]
            yield from self._renderer.draw(scenes)
