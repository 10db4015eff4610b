"""Where a job's frames come from, and which source is picked."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.bop import Frame
from perception.formats.dataset import stored_manifest
from perception.formats.files import fingerprint
from perception.formats.store import open_store
from perception.machine import cores
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator
from perception.render.replicator.discovery import NOT_FOUND, Isaac, rtx_cards
from perception.render.replicator.domes import make_domes
from perception.scene.assets import Assets
from perception.scene.sampler import Sampler

Frames = Callable[[range], Iterator[Frame]]
"""Frame numbers in, labelled frames out."""


class Backend(Protocol):
    """It is pickled, and opened once in each worker process."""

    title: str
    inputs: dict[str, Any]
    """Its name, under `backend`, and whatever else of it decides the frames."""

    def workers(self, asked: int | None) -> int: ...

    def open(self, config: RenderConfig, assets: Assets, slot: int) -> AbstractContextManager[Frames]: ...


class Warp:
    def __init__(self) -> None:
        from perception.render.warp_backend import cuda_devices

        self._gpus, self.inputs = cuda_devices(), {"backend": "warp"}
        self.title = f"MuJoCo Warp on {'CUDA' if self._gpus else 'the CPU'}"

    def workers(self, asked: int | None) -> int:
        return asked or self._gpus or cores()

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, slot: int) -> Iterator[Frames]:
        from perception.render.warp_backend import WarpRenderer

        yield FrameGenerator(config, assets, WarpRenderer(assets, Sampler(config.scene, assets).capacity, slot)).frames


class Replicator:
    title = "Isaac Sim Replicator"

    def __init__(self, isaac: Isaac | None, config: RenderConfig) -> None:
        if isaac is None:
            raise UserError(f"{NOT_FOUND}. Give --isaac-python its python.sh, or render with --backend warp.")
        require(find_spec("pxr"), "The Replicator back end writes USD, and needs `pip install usd-core` for that.")
        folder = config.replicator.dome_folder
        self.isaac, self.domes = isaac, make_domes(folder, np.random.default_rng([config.seed, 4]))
        self.inputs = {"backend": "replicator", "domes": fingerprint(self.domes) if folder else "procedural"}

    def workers(self, asked: int | None) -> int:
        """Never two on one card."""
        cards = max(1, len(self.isaac.gpus))
        return min(asked or cards, cards)

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, slot: int) -> Iterator[Frames]:
        from perception.render.replicator.renderer import ReplicatorRenderer

        isaac = replace(self.isaac, gpus=rtx_cards())  # This may be another machine of a cluster.
        with ReplicatorRenderer(isaac, config, assets, self.domes, slot) as renderer:
            yield FrameGenerator(config, assets, renderer).frames


def choose_backend(wanted: str, isaac: Isaac | None, config: RenderConfig, out: str | None = None) -> Backend:
    """`wanted` is auto, warp or replicator. With auto, a dataset in `out` goes on as it began."""
    if wanted == "auto":
        stored = stored_manifest(open_store(out)) if out else None
        begun = stored.inputs.get("backend") if stored and stored.shards else None
        if begun in ("warp", "replicator"):
            wanted, reason = begun, f"{out} was started with it"
        elif isaac is None:
            wanted, reason = "warp", NOT_FOUND
        elif not isaac.gpus:
            wanted, reason = "warp", "Isaac Sim is here, but no RTX card is"
        else:
            wanted, reason = "replicator", f"{isaac.python} has Isaac Sim, and there are {len(isaac.gpus)} RTX card(s)"
        say(f"Picked --backend {wanted}: {reason}.")
    if wanted == "warp":
        return Warp()
    if isaac and not isaac.gpus:
        say("nvidia-smi lists no RTX card. Trying GPU 0 all the same.")
    return Replicator(isaac, config)
