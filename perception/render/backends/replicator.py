"""The RTX back end, Isaac Sim Replicator. Its renderer is in the package `render/replicator/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.dataset import BackendInputs
from perception.formats.files import fingerprint
from perception.render.backends.base import Availability, FrameSource, GpuUse
from perception.render.config import RenderConfig
from perception.render.random_streams import DOME_STREAM
from perception.render.registry import BackendOptions
from perception.render.replicator.discovery import NOT_FOUND, Isaac, find_isaac, rtx_cards
from perception.render.replicator.domes import make_domes
from perception.render.replicator.layout import SceneBounds, plan_mosaic
from perception.render.replicator.shared_scenes import SharedScenes, part_scene_bounds
from perception.render.replicator.user_files import read_user_files
from perception.scene.assets import Assets

if TYPE_CHECKING:
    from perception.render.replicator.renderer import ReplicatorRenderer

# Never measured. NVIDIA publishes 14 to 41 images a second at 1280 x 720, and this is the middle of that.
_SECONDS_PER_PIXEL = 1 / (24 * 1280 * 720)
_SECONDS_PER_STEP = 0.1  # For the edits to the stage, and reading the annotators.


class Replicator:
    """Draws with one Isaac Sim process on each RTX card."""

    title = "Isaac Sim Replicator"
    gpu_use = GpuUse.REQUIRED

    def __init__(self, isaac: Isaac, config: RenderConfig) -> None:
        dome_folder = config.replicator.dome_folder
        self.isaac = isaac
        self.domes = make_domes(dome_folder, np.random.default_rng([config.seed, DOME_STREAM]))
        domes_checksum = fingerprint(self.domes) if dome_folder else "procedural"
        self.inputs = BackendInputs(backend="replicator", domes=domes_checksum)
        self.user_files = read_user_files(config.replicator)
        if checksum := self.user_files.checksum:
            self.inputs["user_files"] = checksum

    @staticmethod
    def availability(options: BackendOptions) -> Availability:
        isaac = find_isaac(options.isaac_python, options.isaac_timeout)
        if isaac is None:
            return Availability(usable=False, reason=NOT_FOUND)
        if not isaac.gpus:
            return Availability(usable=False, reason="Isaac Sim is here, but no RTX card is")
        reason = f"{isaac.python} has Isaac Sim, and there are {len(isaac.gpus)} RTX card(s)"
        return Availability(usable=True, reason=reason)

    @classmethod
    def create(cls, config: RenderConfig, options: BackendOptions) -> Self:
        isaac = find_isaac(options.isaac_python, options.isaac_timeout)
        if isaac is None:
            raise UserError(f"{NOT_FOUND}. Give --isaac-python its python.sh, or render with --backend warp.")
        if not isaac.gpus:
            say("nvidia-smi lists no RTX card. Trying GPU 0 all the same.")
        if not isaac.draws_tiles and config.replicator.tiles > 1:
            release = f"Isaac Sim {isaac.release}" if isaac.release else "This Isaac Sim states no version, so it"
            say(f"{release} draws one frame in each step. From release 6, it draws {config.replicator.tiles}.")
        require(find_spec("pxr"), "The Replicator back end writes USD, and needs `pip install usd-core` for that.")
        return cls(isaac, config)

    def worker_count(self, requested: int | None) -> int:
        """Never more than one worker for each card."""
        card_count = max(1, len(self.isaac.gpus))
        return min(requested or card_count, card_count)

    def seconds_per_frame(self, config: RenderConfig, assets: Assets) -> float:
        capacity = part_scene_bounds(config, assets).capacity
        return self.estimate_seconds(config, capacity.width, capacity.height)

    def estimate_seconds(self, config: RenderConfig, width: int, height: int) -> float:
        """`seconds_per_frame` for frames of a size. Isaac Sim takes too long to start for it to be timed."""
        mosaic = plan_mosaic(width, height, config.replicator.tiles if self.isaac.draws_tiles else 1)
        step_seconds = _SECONDS_PER_STEP + config.replicator.subframes * mosaic.pixels * _SECONDS_PER_PIXEL
        return step_seconds / mosaic.tiles / self.worker_count(None)

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        with self.renderer(config, assets, worker_index) as renderer:
            yield partial(SharedScenes(config, assets).frames, renderer)

    def renderer(
        self, config: RenderConfig, assets: Assets, worker_index: int, bounds: SceneBounds | None = None
    ) -> "ReplicatorRenderer":
        from perception.render.replicator.renderer import ReplicatorRenderer

        isaac = replace(self.isaac, gpus=rtx_cards())  # This may be another machine of a cluster.
        return ReplicatorRenderer(isaac, config, assets, self.domes, worker_index, self.user_files, bounds)
