"""A sampler joined to a back end: frame numbers in, labelled frames out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from perception.formats.bop import Frame
from perception.formats.cameras import read_camera
from perception.render.config import RenderConfig
from perception.scene.assets import Assets, load_mesh, make_assets, numbered_apart
from perception.scene.description import Scene
from perception.scene.robot import load_robot
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures


def load_assets(config: RenderConfig) -> Assets:
    symmetry = "none" if config.symmetry == "none" else "auto"
    first = load_mesh(config.mesh, config.units, config.object_id, config.symmetry)
    meshes = [first, *(load_mesh(it, config.units, None, symmetry) for it in config.more_meshes)]
    first, *others = numbered_apart([replace(it, up=config.up or it.up) for it in meshes])
    assets = make_assets(first, make_textures(config.scene.materials, np.random.default_rng([config.seed, 0])), others)
    robot, camera = load_robot(config.robot) if config.robot else None, config.camera
    return replace(assets, robot=robot, camera=read_camera(camera) if camera else None)


class Renderer(Protocol):
    batch: int

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]: ...


def scene_number(number: int, config: RenderConfig, sampler: Sampler) -> Scene:
    first = number - number % config.appearances
    pile = config.seed, 9, first // config.scene.bin.views
    scene = sampler.training_view(np.random.default_rng([config.seed, 1, first]), pile)
    return scene if number == first else sampler.restyle(scene, np.random.default_rng([config.seed, 1, number]))


class FrameGenerator:
    """Without a `renderer` it draws with MuJoCo Warp."""

    def __init__(self, config: RenderConfig, assets: Assets, renderer: Renderer | None = None) -> None:
        if renderer is None:
            from perception.render.warp_backend import WarpRenderer

            renderer = WarpRenderer(assets, Sampler(config.scene, assets).capacity)
        self._config, self._sampler, self._renderer = config, Sampler(config.scene, assets), renderer
        self.batch = renderer.batch

    def frames(self, numbers: range) -> Iterator[Frame]:
        for start in range(0, len(numbers), self.batch):
            batch = numbers[start : start + self.batch]
            yield from self._renderer.draw([scene_number(number, self._config, self._sampler) for number in batch])
