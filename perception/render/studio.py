"""A sampler joined to a back end: frame numbers in, labelled frames out."""

from collections.abc import Iterator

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


class Studio:
    def __init__(self, config: RenderConfig, assets: Assets, gpu: int = 0) -> None:
        from perception.render.warp_backend import WarpRenderer

        self._seed, self._looks = config.seed, config.looks
        self._sampler = Sampler(config.scene, assets)
        size, lights = config.scene.view.size, config.scene.lights.count[1]
        self._renderer = WarpRenderer(assets, size, size, self._sampler.most_solids, lights, gpu)
        self.batch = self._renderer.batch

    def frames(self, numbers: range) -> Iterator[Frame]:
        batch = self.batch
        for start in range(0, len(numbers), batch):
            yield from self._renderer.draw([self._scene(number) for number in numbers[start : start + batch]])

    def _scene(self, number: int) -> Scene:
        first = number - number % self._looks
        scene = self._sampler.training_view(np.random.default_rng([self._seed, 1, first]))
        if number == first:
            return scene
        return self._sampler.restyle(scene, np.random.default_rng([self._seed, 1, number]))
