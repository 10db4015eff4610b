"""Draws scenes with one Replicator worker, and draws again what it gets wrong."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from perception.console import say
from perception.errors import UserError
from perception.formats.bop import Frame
from perception.render.config import RenderConfig
from perception.render.replicator.discovery import Isaac
from perception.render.replicator.frames import BadFrame, checked_frame, covering_lens, drawn_size
from perception.render.replicator.process import WorkerFailed, WorkerProcess
from perception.render.replicator.usd_base import BASE, CAMERA, slot_path
from perception.render.replicator.usd_scene import SceneWriter
from perception.scene.assets import Assets
from perception.scene.description import Scene
from perception.scene.sampler import Sampler

_TRIES = 3
_FRAMES_FOR_A_WORKER = 20_000  # Kit's memory is reported to creep for no known cause.
_DOME_INTENSITY = 1000  # Lights a surface to its own colour, going by NVIDIA's examples.


class ReplicatorRenderer:
    batch = 8
    """Scenes sent together, so that the GPU draws one while the last is checked."""

    def __init__(self, isaac: Isaac, config: RenderConfig, assets: Assets, domes: np.ndarray, slot: int = 0) -> None:
        self._isaac, self._subframes = isaac, config.replicator.subframes
        self.folder, self.keep_folder = Path(tempfile.mkdtemp(prefix="sim2real-replicator-")), False
        self._parts, self._capacity = [mesh.part for mesh in assets.part_meshes], Sampler(config.scene, assets).capacity
        gain = _DOME_INTENSITY * config.replicator.light_gain
        self._writer = SceneWriter(self.folder, assets, domes, self._capacity, gain)
        self._job = {
            "stage": str(self.folder / BASE),
            "camera": CAMERA,
            "labelled": [slot_path("seat", seat) for seat in range(len(self._capacity.seats))],
            "size": drawn_size(self._capacity.width, self._capacity.height),
            "gpu": isaac.gpus[slot] if isaac.gpus else 0,
            "path_tracing": config.replicator.path_tracing,
        }
        self._worker: WorkerProcess | None = None
        self.faults, self.peak_megabytes = 0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stop_worker(gently=error is None)
        if not self.keep_folder:
            shutil.rmtree(self.folder)

    @property
    def worker(self) -> WorkerProcess:
        self._worker = self._worker or WorkerProcess(self._isaac.python, self.folder, self._job, self._isaac.timeout)
        return self._worker

    def _stop_worker(self, gently: bool = False) -> None:
        if self._worker:
            self._worker.stop(gently)
        self._worker = None

    def send(self, scene: Scene, subframes: int, number: int = 0) -> Path:
        path = self._writer.write(scene, covering_lens(scene.camera)[0], f"scene{number}.usdc")
        self.worker.request(path, subframes)
        return path

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        """A bad frame gets more subframes, and then a new worker too."""
        frames: dict[int, Frame] = {}
        faults: dict[int, str] = {}
        if self._worker and self._worker.frames >= _FRAMES_FOR_A_WORKER:
            self._stop_worker(gently=True)
        for attempt in range(_TRIES):
            # Suspects go last, so that one that kills the worker takes no other with it.
            todo = sorted(set(range(len(scenes))) - set(frames), key=faults.__contains__)
            if todo and attempt == _TRIES - 1:
                self._stop_worker()
            paths = [self.send(scenes[number], self._subframes * 2**attempt, number) for number in todo]
            for number, path in zip(todo, paths, strict=True):
                try:
                    capture = self.worker.collect(path)
                    self.peak_megabytes = capture.peak_megabytes
                    frames[number] = checked_frame(capture, scenes[number], self._parts, self._capacity)
                except (BadFrame, WorkerFailed) as fault:
                    faults[number], self.faults = str(fault), self.faults + 1
                    say(f"Replicator failed on a frame: {fault}.")
                    if isinstance(fault, WorkerFailed):
                        self._stop_worker()
                        break
        return self._completed(frames, faults, len(scenes))

    def _completed(self, frames: dict[int, Frame], faults: dict[int, str], count: int) -> list[Frame]:
        lost = [number for number in faults if number not in frames]
        if len(frames) < max(1, count - 1):
            self.keep_folder = True
            raise UserError(
                f"Replicator failed {_TRIES} times in a row: {faults[lost[-1]]}. See isaac.log and "
                f"scene{lost[-1]}.usdc in {self.folder}, and run `sim2real check-replicator`. "
                "Finished shards are kept."
            )
        if len(frames) < count:  # Resuming would meet that scene again, and so never finish.
            say("Replicator cannot draw one scene, so a frame beside it is stored twice.")
        return [frames.get(number) or frames[min(frames)] for number in range(count)]
