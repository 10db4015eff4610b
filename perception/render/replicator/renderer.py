"""Draws scenes with one Replicator worker, and draws again what it gets wrong."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from perception.console import say
from perception.errors import UserError
from perception.formats.bop import Frame
from perception.render.config import RenderConfig
from perception.render.replicator.discovery import Isaac
from perception.render.replicator.frames import BadFrame, capture_size, checked_frame, covering_camera
from perception.render.replicator.process import LOG_NAME, WorkerFailed, WorkerProcess
from perception.render.replicator.usd_base import BASE, CAMERA, mesh_slot_path
from perception.render.replicator.usd_scene import SceneWriter
from perception.render.replicator.worker import WorkerSettings
from perception.scene.assets import Assets
from perception.scene.description import Scene
from perception.scene.sampler import Sampler

_MAX_ATTEMPTS = 3
_FRAMES_PER_WORKER = 20_000  # Then it is replaced, since Isaac Sim's memory is reported to creep for no known cause.
_UNIT_DOME_INTENSITY = 1000  # It lights a surface to its own colour, going by NVIDIA's examples.


@dataclass
class _Batch:
    """The progress of one call of `draw`. Both dictionaries are keyed by the index of the scene."""

    scenes: Sequence[Scene]
    frames: dict[int, Frame]
    faults: dict[int, str]
    """The latest fault of each scene that has had one, even if it was drawn later."""

    def unfinished(self) -> list[int]:
        """Scenes that have failed go last, so that one that kills the worker takes no other with it."""
        indices = [index for index in range(len(self.scenes)) if index not in self.frames]
        return sorted(indices, key=lambda index: index in self.faults)


class ReplicatorRenderer:
    """A `Renderer` that starts Isaac Sim on first use. Use it as a context manager, which stops it and cleans up.

    Attributes:
        folder: A temporary folder with the USD files, the captures and Isaac Sim's log.
        keep_folder: Whether that folder is left behind, as evidence of a failure.
        fault_count: How many captures have been rejected or lost.
        peak_megabytes: The worker's peak memory, as of its latest capture.
    """

    batch = 8
    """Scenes are sent together, so that the GPU draws one while the one before it is checked."""

    def __init__(
        self, isaac: Isaac, config: RenderConfig, assets: Assets, domes: np.ndarray, worker_index: int = 0
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sim2real-replicator-"))
        self.keep_folder = False
        self.fault_count = 0
        self.peak_megabytes = 0.0

        self._isaac = isaac
        self._subframes = config.replicator.subframes
        self._parts = [mesh.part for mesh in assets.part_meshes]
        self._capacity = Sampler(config.scene, assets).capacity
        gain = _UNIT_DOME_INTENSITY * config.replicator.light_gain
        self._scene_writer = SceneWriter(self.folder, assets, domes, self._capacity, gain)
        self._worker_settings = WorkerSettings(
            stage=str(self.folder / BASE),
            camera=CAMERA,
            labelled=[mesh_slot_path(slot) for slot in range(len(self._capacity.mesh_slots))],
            size=capture_size(self._capacity.width, self._capacity.height),
            gpu=isaac.gpus[worker_index] if isaac.gpus else 0,
            path_tracing=config.replicator.path_tracing,
        )
        self._worker: WorkerProcess | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stop_worker(gracefully=error_type is None)
        if not self.keep_folder:
            shutil.rmtree(self.folder)

    @property
    def worker(self) -> WorkerProcess:
        """The running worker. One is started if there is none."""
        if self._worker is None:
            self._worker = WorkerProcess(self._isaac.python, self.folder, self._worker_settings, self._isaac.timeout)
        return self._worker

    def _stop_worker(self, gracefully: bool) -> None:
        if self._worker is not None:
            self._worker.stop(gracefully)
        self._worker = None

    def submit(self, scene: Scene, subframes: int, index: int = 0) -> Path:
        """Writes the scene as USD and asks the worker for it. Returns the path to give to `worker.collect`."""
        path = self._scene_writer.write(scene, covering_camera(scene.camera).camera, _scene_file_name(index))
        self.worker.request(path, subframes)
        return path

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        """Each retry of a bad frame doubles the subframes, and the last one also gets a new worker."""
        if self._worker is not None and self._worker.frame_count >= _FRAMES_PER_WORKER:
            self._stop_worker(gracefully=True)

        batch = _Batch(scenes, frames={}, faults={})
        for attempt in range(_MAX_ATTEMPTS):
            if not batch.unfinished():
                break
            if attempt == _MAX_ATTEMPTS - 1:
                self._stop_worker(gracefully=False)
            self._attempt(batch, self._subframes * 2**attempt)
        return self._finish(batch)

    def _attempt(self, batch: _Batch, subframes: int) -> None:
        """Tries each unfinished scene once, or until the worker fails."""
        paths = {index: self.submit(batch.scenes[index], subframes, index) for index in batch.unfinished()}
        for index, path in paths.items():
            try:
                capture = self.worker.collect(path)
                self.peak_megabytes = capture.peak_megabytes
                batch.frames[index] = checked_frame(capture, batch.scenes[index], self._parts, self._capacity)
            except BadFrame as fault:
                self._record_fault(batch, index, fault)
            except WorkerFailed as fault:
                self._record_fault(batch, index, fault)
                self._stop_worker(gracefully=False)
                return

    def _record_fault(self, batch: _Batch, index: int, fault: Exception) -> None:
        batch.faults[index] = str(fault)
        self.fault_count += 1
        say(f"Replicator failed on a frame: {fault}.")

    def _finish(self, batch: _Batch) -> list[Frame]:
        """Returns a frame for every scene. One failed scene is replaced by another frame, and more stop the job."""
        scene_count = len(batch.scenes)
        failed_count = scene_count - len(batch.frames)
        if failed_count > 1 or not batch.frames:
            self.keep_folder = True
            last_failed = [index for index in batch.faults if index not in batch.frames][-1]
            raise UserError(
                f"Replicator failed {_MAX_ATTEMPTS} times in a row: {batch.faults[last_failed]}. See {LOG_NAME} and "
                f"{_scene_file_name(last_failed)} in {self.folder}, and run `sim2real check-replicator`. "
                "Finished shards are kept."
            )
        if failed_count:  # A job that stopped here would meet the same scene when resumed, and so never finish.
            say("Replicator cannot draw one scene, so a frame beside it is stored twice.")
        substitute = batch.frames[min(batch.frames)]
        return [batch.frames.get(index, substitute) for index in range(scene_count)]


def _scene_file_name(index: int) -> str:
    return f"scene{index}.usdc"
