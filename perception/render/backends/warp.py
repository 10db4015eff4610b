"""The embedded back end, MuJoCo Warp. Its renderer is in `render/warp_renderer.py`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from perception.errors import require
from perception.formats.dataset import BackendInputs
from perception.machine import cores
from perception.render.backends.base import Availability, FrameSource, GpuUse
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator
from perception.render.registry import BackendOptions
from perception.scene.assets import Assets
from perception.scene.sampler import Sampler

_WORKERS_PER_GPU = 8  # Much of a frame's time is host work, so one leaves a GPU idle. Each holds a CUDA context.
_WORKER_EFFICIENCY = 0.85
_TIMED_FRAMES = 64
_STORING_FACTOR = 1.15  # A frame with its encoding, against the drawing alone.


class Warp:
    """Casts rays on CUDA where there is a device, and otherwise on the CPU."""

    gpu_use = GpuUse.IF_AVAILABLE

    def __init__(self) -> None:
        from perception.render.warp_renderer import cuda_devices

        self._gpu_count = cuda_devices()
        self.title = f"MuJoCo Warp on {'CUDA' if self._gpu_count else 'the CPU'}"
        self.inputs = BackendInputs(backend="warp")

    @staticmethod
    def availability(options: BackendOptions) -> Availability:
        return Availability(usable=True, reason="it runs on any machine")

    @classmethod
    def create(cls, config: RenderConfig, options: BackendOptions) -> Self:
        require(
            not config.replicator.user_files,
            f"Only Replicator can use {', '.join(map(str, config.replicator.user_files))}. Give --backend replicator, "
            "or leave out replicator.environment, replicator.materials and replicator.hook.",
        )
        return cls()

    def worker_count(self, requested: int | None) -> int:
        if requested or not self._gpu_count:
            return requested or cores()
        return max(self._gpu_count, min(cores(), _WORKERS_PER_GPU * self._gpu_count))

    def seconds_per_frame(self, config: RenderConfig, assets: Assets) -> float:
        """Times one worker. On CUDA the others share its device, so it is an upper bound."""
        with self.open(config, assets, worker_index=0) as frames:
            list(frames(range(1)))  # Compiles the kernels, the first time on a machine.
            count = _TIMED_FRAMES if assets.camera is None else _TIMED_FRAMES // 16
            started = time.monotonic()
            list(frames(range(count)))
            seconds = (time.monotonic() - started) / count
        return _STORING_FACTOR * seconds / (self._gpu_count or max(1.0, _WORKER_EFFICIENCY * cores()))

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        from perception.render.warp_renderer import WarpRenderer

        capacity = Sampler(config.scene, assets).capacity
        renderer = WarpRenderer(assets, capacity, gpu=worker_index)
        yield FrameGenerator(config, assets, renderer).frames
