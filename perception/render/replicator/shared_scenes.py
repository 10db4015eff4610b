"""Samples a pose encoder's scenes so that Replicator can draw many frames in one step.

`replicator.views` frames in a row show one scene, and `replicator.tiles` frames in a row have the same lights.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from perception.formats.bop import Frame
from perception.render.config import RenderConfig
from perception.render.frame_generator import Renderer, batches, pile_seed
from perception.render.random_streams import FRAME_STREAM
from perception.render.replicator.layout import SceneBounds
from perception.scene.assets import Assets
from perception.scene.description import Scene
from perception.scene.sampler import Sampler

NEAR_PLANE = 0.01
"""Diameters of the smallest part."""
_FAR_PLANE = 500  # Diameters of the largest part.
_CACHED_SCENES = 8


def part_scene_bounds(config: RenderConfig, assets: Assets) -> SceneBounds:
    views = config.replicator.views
    capacity = Sampler(config.scene, assets).capacity_for_views(views)
    solids = capacity.solids
    # A capsule is drawn as a cylinder and two ellipsoids.
    shape_slots = {"plane": 2, "box": solids, "cylinder": 2 * solids, "ellipsoid": 3 * solids}
    diameters = [mesh.part.diameter for mesh in assets.part_meshes]
    return SceneBounds(capacity, shape_slots, views, NEAR_PLANE * min(diameters), _FAR_PLANE * max(diameters))


def with_lights_of(scene: Scene, other: Scene) -> Scene:
    return replace(scene, lights=other.lights, ambient=other.ambient, dome=other.dome)


class SharedScenes:
    """Samples scenes by frame number. With one view and one tile, they are those of `frame_generator.sample_scene`."""

    def __init__(self, config: RenderConfig, assets: Assets) -> None:
        self._config = config
        self._sampler = Sampler(config.scene, assets)
        self._views = lru_cache(_CACHED_SCENES)(self._sample_views)

    def scene(self, number: int) -> Scene:
        settings = self._config.replicator
        geometry_index, appearance = divmod(number, self._config.appearances)
        first_of_step = geometry_index - geometry_index % settings.tiles
        lit_scene = self._views(first_of_step // settings.views, appearance)[0]
        scene_index, view = divmod(geometry_index, settings.views)
        return with_lights_of(self._views(scene_index, appearance)[view], lit_scene)

    def frames(self, renderer: Renderer, numbers: range) -> Iterator[Frame]:
        for batch in batches(numbers, renderer.batch):
            yield from renderer.draw([self.scene(number) for number in batch])

    def _sample_views(self, scene_index: int, appearance: int) -> list[Scene]:
        config = self._config
        number = scene_index * config.replicator.views * config.appearances + appearance
        rng = np.random.default_rng([config.seed, FRAME_STREAM, number])
        if appearance == 0:
            return self._sampler.sample_views(config.replicator.views, rng, pile_seed(number, config))
        views = self._views(scene_index, 0)
        repainted = self._sampler.resample_appearance(views[0], rng)
        return [replace(repainted, camera=view.camera, world_from_camera=view.world_from_camera) for view in views]
