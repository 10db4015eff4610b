"""Draws scenes with one Replicator worker, and draws again what it gets wrong."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from perception.console import say
from perception.errors import UserError
from perception.formats.bop import Frame
from perception.render.config import RenderConfig
from perception.render.replicator import usd_base
from perception.render.replicator.discovery import Isaac
from perception.render.replicator.frames import BadFrame, DrawnScene, checked_frame
from perception.render.replicator.layout import SceneBounds, StageLayout, assign_copies, group_into_steps, plan_mosaic
from perception.render.replicator.process import LOG_NAME, Capture, WorkerFailed, WorkerProcess
from perception.render.replicator.shared_scenes import part_scene_bounds
from perception.render.replicator.usd_scene import SceneWriter, scene_seed
from perception.render.replicator.user_files import UserFiles
from perception.render.replicator.worker import WorkerSettings
from perception.scene.assets import Assets
from perception.scene.description import Scene

_MAX_ATTEMPTS = 3
_STEPS_PER_BATCH = 8  # They are sent together, so that the GPU draws one while the one before it is checked.
_STEPS_PER_WORKER = 20_000  # Then it is replaced, since Isaac Sim's memory is reported to creep for no known cause.


@dataclass
class _Batch:
    """The progress of one call of `draw`. The dictionaries are keyed by the index of the scene."""

    scenes: Sequence[Scene]
    drawn: dict[int, DrawnScene] = field(default_factory=dict)
    fault_counts: Counter[int] = field(default_factory=Counter)
    faults: dict[int, str] = field(default_factory=dict)
    """The latest fault of each scene that has had one, with its file."""

    def unfinished(self) -> dict[int, Scene]:
        """Those that have failed most go last, so that one that kills the worker takes no other with it."""
        indices = [index for index in range(len(self.scenes)) if index not in self.drawn]
        return {index: self.scenes[index] for index in sorted(indices, key=self.fault_counts.__getitem__)}


class ReplicatorRenderer:
    """A `Renderer` that starts Isaac Sim on first use. Use it as a context manager, which stops it and cleans up.

    Args:
        isaac: The installation.
        config: Its `replicator` section is read.
        assets: What the scenes refer to.
        domes: From `make_domes`.
        worker_index: Chooses the card.
        user_files: What the user adds to the stage.
        bounds: Of the scenes. By default, those of a pose encoder's scenes with this config.

    Attributes:
        batch: How many scenes it prefers to get in one call.
        folder: A temporary folder with the USD files, the captures and Isaac Sim's log.
        keep_folder: Whether that folder is left behind, as evidence of a failure.
        fault_count: How many frames have been rejected or lost.
        peak_megabytes: The worker's peak memory, as of its latest capture.
    """

    def __init__(
        self,
        isaac: Isaac,
        config: RenderConfig,
        assets: Assets,
        domes: np.ndarray,
        worker_index: int = 0,
        user_files: UserFiles | None = None,
        bounds: SceneBounds | None = None,
    ) -> None:
        settings = config.replicator
        user_files = user_files or UserFiles()
        bounds = bounds or part_scene_bounds(config, assets)
        if user_files.environment:
            bounds = replace(bounds, far=max(bounds.far, 2 * user_files.environment.radius))
        capacity = bounds.capacity
        mosaic = plan_mosaic(capacity.width, capacity.height, settings.tiles if isaac.draws_tiles else 1)
        self.layout = StageLayout(bounds, mosaic)
        self.batch = _STEPS_PER_BATCH * mosaic.tiles
        self.folder = Path(tempfile.mkdtemp(prefix="sim2real-replicator-"))
        self.keep_folder = False
        self.fault_count = 0
        self.peak_megabytes = 0.0

        self._isaac = isaac
        self._subframes = settings.subframes
        self._parts = [mesh.part for mesh in assets.part_meshes]
        self._scene_writer = SceneWriter(self.folder, assets, domes, self.layout, user_files, settings)
        roots = [usd_base.copy_path(copy) for copy in range(self.layout.copies)]
        slots = range(len(capacity.mesh_slots))
        self._worker_settings = WorkerSettings(
            stage=str(self.folder / usd_base.BASE),
            camera=usd_base.camera_path(0),
            more_cameras=[usd_base.camera_path(tile) for tile in range(1, mosaic.tiles)],
            labelled=[usd_base.mesh_slot_path(root, slot) for root in roots for slot in slots],
            size=mosaic.tile_size,
            gpu=isaac.gpus[worker_index] if isaac.gpus else 0,
            path_tracing=settings.path_tracing,
            hook=str(user_files.hook) if user_files.hook else None,
            hook_roots=roots,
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

    def submit(self, scenes: Sequence[Scene], subframes: int, name: str = "step.usdc") -> Path:
        """Writes one step's scenes as USD, and asks the worker for them. Returns the path to give to `collect`."""
        path = self._scene_writer.write(scenes, name)
        roots = [usd_base.copy_path(copy) for copy in assign_copies(scenes)]
        self.worker.request(path, subframes, dict(zip(roots, map(scene_seed, scenes), strict=True)))
        return path

    def collect(self, path: Path, scenes: Sequence[Scene]) -> list[Capture]:
        """Waits for a step, and returns each scene's tile. Its labels count the slots of that scene's own copy."""
        capture = self.worker.collect(path)
        self.peak_megabytes = capture.peak_megabytes
        mosaic = self.layout.mosaic
        slot_count = len(self.layout.bounds.capacity.mesh_slots)
        tiles = []
        for tile, copy in enumerate(assign_copies(scenes)):
            labels = mosaic.cut(capture.labels, tile).astype(np.int32)
            # A slot of another copy gets a label that no scene has.
            label_copies, slots = np.divmod(labels - 1, slot_count)
            own_labels = np.select([labels == 0, label_copies == copy], [0, slots + 1], slot_count + 1)
            rgb = mosaic.cut(capture.rgb, tile)
            depth = mosaic.cut(capture.depth, tile)
            tiles.append(replace(capture, rgb=rgb, depth=depth, labels=own_labels.astype(np.uint16)))
        return tiles

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        """If one scene cannot be drawn, another frame takes its place."""
        drawn = self.draw_scenes(scenes)
        frames = {index: result.frame for index, result in enumerate(drawn) if result}
        return fill_gaps(frames, len(scenes))

    def draw_scenes(self, scenes: Sequence[Scene]) -> list[DrawnScene | None]:
        """Each retry of a bad frame doubles the subframes, and the last one also gets a new worker.

        The few frames that fail every time are None. More of them stop the job.
        """
        if self._worker is not None and self._worker.step_count >= _STEPS_PER_WORKER:
            self._stop_worker(gracefully=True)

        batch = _Batch(scenes)
        for attempt in range(_MAX_ATTEMPTS):
            if not batch.unfinished():
                break
            if attempt == _MAX_ATTEMPTS - 1:
                self._stop_worker(gracefully=False)
            self._attempt(batch, attempt)
        self._require_enough(batch)
        return [batch.drawn.get(index) for index in range(len(scenes))]

    def _attempt(self, batch: _Batch, attempt: int) -> None:
        """Tries each unfinished scene once, or until the worker fails. In a retry, each has a step to itself."""
        copies = 1 if attempt else self.layout.copies
        requests = []
        for indices in group_into_steps(batch.unfinished(), self.layout.mosaic.tiles, copies):
            scenes = [batch.scenes[index] for index in indices]
            path = self.submit(scenes, self._subframes * 2**attempt, f"scene{indices[0]}.usdc")
            requests.append((indices, scenes, path))

        for indices, scenes, path in requests:
            try:
                tiles = self.collect(path, scenes)
            except WorkerFailed as fault:
                self._record_faults(batch, dict.fromkeys(indices, str(fault)), path)
                self._stop_worker(gracefully=False)
                return
            faults = {}
            for index, scene, tile in zip(indices, scenes, tiles, strict=True):
                try:
                    batch.drawn[index] = checked_frame(tile, scene, self._parts, self.layout.bounds.capacity)
                except BadFrame as fault:
                    faults[index] = str(fault)
            self._record_faults(batch, faults, path)

    def _record_faults(self, batch: _Batch, faults: dict[int, str], path: Path) -> None:
        batch.faults |= {index: f"{fault}. See {LOG_NAME} and {path.name}" for index, fault in faults.items()}
        batch.fault_counts.update(faults.keys())
        self.fault_count += len(faults)
        for fault, count in Counter(faults.values()).items():
            say(f"Replicator failed on {count} frame(s): {fault}.")

    def _require_enough(self, batch: _Batch) -> None:
        """A job that stopped at one bad scene would meet it again when resumed, and so never finish."""
        failed = list(batch.unfinished())
        if batch.drawn and len(failed) <= self.layout.bounds.views:
            return
        self.keep_folder = True
        hook_advice = " A hook must not move or hide the part or a camera." if self._worker_settings["hook"] else ""
        raise UserError(
            f"Replicator failed {_MAX_ATTEMPTS} times in a row: {batch.faults[failed[-1]]} in {self.folder}, and run "
            f"`sim2real check-replicator`.{hook_advice} Finished shards are kept."
        )


def fill_gaps(frames: dict[int, Frame], count: int) -> list[Frame]:
    """The frames with the indices up to `count`. The first takes the place of any that are missing."""
    if len(frames) < count:
        say("Replicator cannot draw one scene, so a frame beside it is stored twice.")
    substitute = frames[min(frames)]
    return [frames.get(index, substitute) for index in range(count)]
