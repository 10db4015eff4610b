"""Workcell datasets: the whole frames of a workcell's cameras, with masks, keypoints and the state as labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.configs import build, to_stored
from perception.formats.dataset import FORMAT_VERSION, BackendInputs, Dataset
from perception.formats.files import check_version, encode_json, expecting, fingerprint, read_text
from perception.geometry.part import Mesh
from perception.render.backends import Backend, Warp
from perception.render.backends.base import FrameSource
from perception.render.backends.replicator import Replicator
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_part_meshes
from perception.render.job import render_dataset
from perception.render.random_streams import (
    TEXTURE_STREAM,
)
from perception.robot.config import WorkcellConfig
from perception.robot.envs.batch_renderer import frame_size
from perception.robot.envs.layout import lay_out_workcell, with_distortion
from perception.robot.envs.workcell_frames import WorkcellFrames, describe_frames, shows_arm
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.robot.tasks import Task
from perception.robot.tasks.reach import Reach
from perception.scene.assets import Assets, make_assets
from perception.scene.textures import SIZE, make_textures

WORKCELL_FILE = "workcell.json"
"""In the dataset's folder: the workcell as it was laid out, and the task."""


def dataset_workcell(config: RenderConfig, workcell: WorkcellConfig, task: Task | None) -> Workcell:
    """Lays out the workcell for the config's part, camera and robot. Without a task, nothing needs to be in reach."""
    require(not config.more_meshes, "--observation pixels draws one part. Give one --mesh.")
    require(not config.clutter_meshes, "--observation pixels has its own clutter. Leave out --clutter.")
    (mesh,) = load_part_meshes(config)
    camera = read_camera(config.camera) if config.camera else DEFAULT_CAMERA
    workcell = replace(workcell, robot=config.robot or workcell.robot)
    laid_out = lay_out_workcell(workcell, task or Reach(), mesh, camera, checks=task is not None)
    return with_distortion(laid_out, camera)


def render_workcell_dataset(
    config: RenderConfig,
    frames: int,
    out: Path | str,
    workcell: WorkcellConfig | Workcell,
    task: Task | None,
    workers: int | None = None,
    ray: str | None = None,
    backend: Backend | None = None,
) -> None:
    """As `render_dataset`, for a workcell in which the arm does `task`. Without a task, the part only lies there."""
    if isinstance(workcell, WorkcellConfig):
        workcell = dataset_workcell(config, workcell, task)
    assets = manifest_assets(config, workcell.mesh)
    say(assets.describe())
    stored = {
        "format_version": FORMAT_VERSION,
        "workcell": workcell.to_stored(),
        "task": None if task is None else to_stored(task),
        "up": workcell.mesh.up,
    }
    backend = workcell_backend(backend, workcell, task, config)
    render_dataset(config, frames, out, workers, assets, backend, ray, {WORKCELL_FILE: encode_json(stored)})


def read_dataset_workcell(dataset: Dataset) -> tuple[Workcell, Task | None]:
    """The workcell and the task that a workcell dataset was rendered with."""
    require(
        dataset.workcell,
        f"{dataset.folder} is not a workcell dataset. Make one with `sim2real render --observation pixels`.",
    )
    path = dataset.folder / WORKCELL_FILE
    with expecting(path, "what `sim2real render --observation pixels` wrote"):
        stored = json.loads(read_text(path))
        check_version(path, stored["format_version"], FORMAT_VERSION)
        mesh = replace(dataset.mesh, up=stored["up"])
        workcell = Workcell.from_stored(stored["workcell"], mesh, str(path))
        return workcell, stored["task"] and build(Task, stored["task"], str(path))


class WorkcellBackend(Warp):
    """Gives a render job the frames of `WorkcellFrames`."""

    def __init__(self, workcell: Workcell, task: Task | None, config: RenderConfig) -> None:
        super().__init__()
        self._workcell = workcell
        self._task = task
        self.title = self.title.replace("MuJoCo Warp", "the rasterizer")
        self.inputs = _with_workcell(BackendInputs(backend="rasterizer"), workcell, task, config)

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        yield WorkcellFrames(self._workcell, self._task, config, gpu=worker_index).frames


class ReplicatorWorkcellBackend:
    """Gives a render job the frames of `ReplicatorWorkcellFrames`."""

    def __init__(self, replicator: Replicator, workcell: Workcell, task: Task | None, config: RenderConfig) -> None:
        require(
            config.scene.pixels.appearance != "held_out",
            "Only the rasterizer draws the held-out simulated camera. Give --backend warp.",
        )
        self._replicator = replicator
        self._workcell = workcell
        self._task = task
        self.title = replicator.title
        self.gpu_use = replicator.gpu_use
        self.inputs = _with_workcell(replicator.inputs, workcell, task, config)

    def worker_count(self, requested: int | None) -> int:
        return self._replicator.worker_count(requested)

    def seconds_per_frame(self, config: RenderConfig, assets: Assets) -> float:
        return self._replicator.estimate_seconds(config, *frame_size(self._workcell.camera, config.scene.pixels.width))

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        from perception.robot.envs.replicator_frames import ReplicatorWorkcellFrames

        frames = ReplicatorWorkcellFrames(self._replicator, self._workcell, self._task, config, worker_index)
        with frames.replicator:
            yield frames.frames


def workcell_backend(backend: Backend | None, workcell: Workcell, task: Task | None, config: RenderConfig) -> Backend:
    """The counterpart for a workcell of one of the registry's back ends. That of Warp is the rasterizer."""
    if isinstance(backend, Replicator):
        return ReplicatorWorkcellBackend(backend, workcell, task, config)
    if backend is not None:
        require(isinstance(backend, Warp), f"{backend.title} cannot draw a workcell. Give --backend warp.")
    return WorkcellBackend(workcell, task, config)


def _with_workcell(inputs: BackendInputs, workcell: Workcell, task: Task | None, config: RenderConfig) -> BackendInputs:
    return {
        **inputs,
        "workcell": describe_frames(workcell, task, config).to_stored(),
        "task": None if task is None else to_stored(task),
        "arm": _fingerprint_arm(workcell) if shows_arm(workcell, task) else None,
    }


def _fingerprint_arm(workcell: Workcell) -> str:
    """A checksum of what decides how the arm and the task's objects look and move."""
    arm = workcell.arm
    arrays = [np.frombuffer(arm.xml.encode(), np.uint8), workcell.home]
    if workcell.simulates_part:
        arrays.append(np.array([workcell.part_mass, workcell.config.friction]))
    for link in arm.links.values():
        arrays += [link.part.vertices, np.asarray(link.colours)]
    for added in workcell.objects:
        arrays += [added.mesh.part.vertices, added.base_from_object, np.array([added.mass or 0, added.position_error])]
    return fingerprint(*arrays)


def manifest_assets(config: RenderConfig, mesh: Mesh) -> Assets:
    """What the job takes checksums of. Procedural textures need none, and each worker makes its own."""
    materials = config.scene.materials
    if materials.texture_folder is None:
        return make_assets(mesh, np.zeros((0, SIZE, SIZE, 3), np.uint8))
    return make_assets(mesh, make_textures(materials, np.random.default_rng([config.seed, TEXTURE_STREAM])))
