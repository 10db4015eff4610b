"""The RTX back end, Isaac Sim Replicator. Its renderer is in the package `render/replicator/`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Self

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.dataset import BackendInputs
from perception.formats.files import fingerprint
from perception.render.backends.base import Availability, FrameSource, GpuUse
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator
from perception.render.random_streams import DOME_STREAM
from perception.render.registry import BackendOptions
from perception.render.replicator.discovery import NOT_FOUND, Isaac, find_isaac, rtx_cards
from perception.render.replicator.domes import make_domes
from perception.scene.assets import Assets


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
        require(find_spec("pxr"), "The Replicator back end writes USD, and needs `pip install usd-core` for that.")
        return cls(isaac, config)

    def worker_count(self, requested: int | None) -> int:
        """Never more than one worker for each card."""
        card_count = max(1, len(self.isaac.gpus))
        return min(requested or card_count, card_count)

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        from perception.render.replicator.renderer import ReplicatorRenderer

        isaac = replace(self.isaac, gpus=rtx_cards())  # This may be another machine of a cluster.
        with ReplicatorRenderer(isaac, config, assets, self.domes, worker_index) as renderer:
            yield FrameGenerator(config, assets, renderer).frames
