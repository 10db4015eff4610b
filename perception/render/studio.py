"""A sampler joined to a back end: frame numbers in, labelled frames out."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from perception.formats.bop import Frame
from perception.render.config import RenderConfig
from perception.scene.assets import Assets, load_mesh, make_assets
from perception.scene.description import Scene
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures


def load_assets(config: RenderConfig) -> Assets:
    mesh = load_mesh(config.mesh, config.units, config.object_id, config.symmetry)
    return make_assets(mesh, make_textures(config.scene.materials, np.random.default_rng([config.seed, 0])))


class Renderer(Protocol):
    batch: int

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]: ...


def capacity(config: RenderConfig, assets: Assets) -> tuple[int, int, int, int]:
    """What a renderer must hold: the width, the height, solids of each kind, and lights."""
    size = config.scene.view.size
    return size, size, Sampler(config.scene, assets).most_solids, config.scene.lights.count[1]


def scene_number(number: int, config: RenderConfig, sampler: Sampler) -> Scene:
    first = number - number % config.looks
    scene = sampler.training_view(np.random.default_rng([config.seed, 1, first]))
    return scene if number == first else sampler.restyle(scene, np.random.default_rng([config.seed, 1, number]))


class Studio:
    """Without a `renderer` it draws with MuJoCo Warp."""

    def __init__(self, config: RenderConfig, assets: Assets, renderer: Renderer | None = None) -> None:
        if renderer is None:
            from perception.render.warp_backend import WarpRenderer

            renderer = WarpRenderer(assets, *capacity(config, assets))
        self._config, self._sampler, self._renderer = config, Sampler(config.scene, assets), renderer
        self.batch = renderer.batch

    def frames(self, numbers: range) -> Iterator[Frame]:
        for start in range(0, len(numbers), self.batch):
            batch = numbers[start : start + self.batch]
            yield from self._renderer.draw([scene_number(number, self._config, self._sampler) for number in batch])
