"""The embedded back end, MuJoCo Warp. Its renderer is in `render/warp_renderer.py`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from perception.formats.dataset import BackendInputs
from perception.machine import cores
from perception.render.backends.base import Availability, FrameSource, GpuUse
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator
from perception.render.registry import BackendOptions
from perception.scene.assets import Assets
from perception.scene.sampler import Sampler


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
        return cls()

    def worker_count(self, requested: int | None) -> int:
        return requested or self._gpu_count or cores()

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        from perception.render.warp_renderer import WarpRenderer

        capacity = Sampler(config.scene, assets).capacity
        renderer = WarpRenderer(assets, capacity, gpu=worker_index)
        yield FrameGenerator(config, assets, renderer).frames
