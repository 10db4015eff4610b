"""Workcell datasets: the whole frames of a workcell's cameras, with masks, keypoints and the state as labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.bop import Frame, Instance
from perception.formats.cameras import read_camera
from perception.formats.configs import build, to_stored
from perception.formats.dataset import FORMAT_VERSION, BackendInputs, Dataset
from perception.formats.files import check_version, encode_json, expecting, fingerprint, read_text
from perception.formats.workcell_labels import WorkcellInfo, WorkcellLabels
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, transform
from perception.render.backends import Warp
from perception.render.backends.base import FrameSource
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_part_meshes
from perception.render.job import render_dataset
from perception.render.random_streams import (
    APPEARANCE_STREAM,
    EPISODE_STREAM,
    FRAME_STREAM,
    TEXTURE_STREAM,
)
from perception.render.rasterizer import Label
from perception.robot.config import WorkcellConfig
from perception.robot.envs.batch_renderer import BatchRenderer, cameras_at, frame_size
from perception.robot.envs.demonstrations import demonstration_poses, random_poses
from perception.robot.envs.layout import lay_out_workcell, with_distortion
from perception.robot.envs.workcell_state import WorkcellPoses, state_labels, workcell_info
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.robot.tasks import Task
from perception.robot.tasks.reach import Reach
from perception.scene.assets import Assets, make_assets
from perception.scene.textures import SIZE, make_textures

WORKCELL_FILE = "workcell.json"
"""In the dataset's folder: the workcell as it was laid out, and the task."""

_EPISODES_PER_BLOCK = 50  # They are simulated together. Changing it would change every dataset.
_FRAMES_PER_BATCH = 50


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
) -> None:
    """As `render_dataset`, for a workcell in which the arm does `task`. Without a task, the part only lies there."""
    if isinstance(workcell, WorkcellConfig):
        workcell = dataset_workcell(config, workcell, task)
    assets = _manifest_assets(config, workcell.mesh)
    say(assets.describe())
    stored = {
        "format_version": FORMAT_VERSION,
        "workcell": workcell.to_stored(),
        "task": None if task is None else to_stored(task),
        "up": workcell.mesh.up,
    }
    backend = WorkcellBackend(workcell, task, config)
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


class WorkcellFrames:
    """Draws labelled frames by number. A frame depends only on the workcell, the task, the config and its number.

    Consecutive frames are a scene's appearances, and consecutive scenes are one moment from each camera in turn.
    """

    def __init__(self, workcell: Workcell, task: Task | None, config: RenderConfig, gpu: int = 0) -> None:
        self._workcell = workcell
        self._task = task
        self._config = config
        self._has_arm = _has_arm(workcell, task)
        self.info = _describe(workcell, task, config)
        texture_rng = np.random.default_rng([config.seed, TEXTURE_STREAM])
        self._renderer = BatchRenderer(
            workcell, config.scene, _FRAMES_PER_BATCH, texture_rng, draws_arm=self._has_arm, gpu=gpu
        )
        self._block: tuple[int, WorkcellPoses] | None = None

    def frames(self, numbers: range) -> Iterator[Frame]:
        for start in range(0, len(numbers), _FRAMES_PER_BATCH):
            yield from self._draw(np.array(numbers[start : start + _FRAMES_PER_BATCH]))

    def _draw(self, numbers: np.ndarray) -> list[Frame]:
        config = self._config
        renderer = self._renderer
        scene_numbers = numbers // config.appearances
        moments, camera_indices = np.divmod(scene_numbers, len(self.info.cameras))
        poses = self._poses(moments)
        slots = np.arange(len(numbers))

        appearance_rngs = [np.random.default_rng([config.seed, APPEARANCE_STREAM, number]) for number in numbers]
        has_part = np.ones(len(numbers), bool)
        scenes = []
        for slot in slots:
            rng = np.random.default_rng([config.seed, FRAME_STREAM, scene_numbers[slot]])
            has_part[slot] = rng.random() >= config.scene.part.absent_prob
            renderer.sample_camera_errors(slots[slot, None], rng)
            scenes.append(renderer.sample_scene(poses.base_from_part[slot], rng, appearance_rngs[slot]))
        renderer.set_scenes(slots, scenes, has_part)

        frames: dict[int, Frame] = {}
        for camera_index in np.unique(camera_indices).tolist():
            chosen = slots[camera_indices == camera_index]
            rngs = [appearance_rngs[slot] for slot in chosen]
            labelled = self._labelled_frames(chosen, poses.select(chosen), has_part[chosen], camera_index, rngs)
            frames.update(zip(chosen.tolist(), labelled, strict=True))
        return [frames[slot] for slot in slots.tolist()]

    def _labelled_frames(
        self,
        slots: np.ndarray,
        poses: WorkcellPoses,
        has_part: np.ndarray,
        camera_index: int,
        noise_rngs: list[np.random.Generator],
    ) -> Iterator[Frame]:
        renderer = self._renderer
        images = renderer.render_poses(slots, poses, camera_index, noise_rngs)
        amodal_masks = renderer.amodal_masks(slots, poses.joints, poses.base_from_part, camera_index, poses.part_scales)
        base_from_cameras = renderer.base_from_cameras(slots, poses.joints, camera_index)

        states = state_labels(self._workcell, poses, camera_index, self._has_arm)
        is_of_part = np.char.startswith(self.info.state_names, "part_")
        states[np.ix_(~has_part, is_of_part)] = np.nan
        points = states[:, : 3 * len(self.info.keypoint_names)].reshape(len(slots), -1, 3)

        for index, camera in enumerate(renderer.true_cameras(slots, camera_index)):
            camera_from_base = invert(base_from_cameras[index])
            visible = images.labels[index] == Label.PART
            mask = amodal_masks[index] | visible
            instances = []
            if mask.any():
                camera_from_part = camera_from_base @ poses.base_from_part[index]
                instances.append(Instance(self._workcell.part.object_id, camera_from_part, mask, visible))
            labels = WorkcellLabels(
                camera_index=camera_index,
                arm_mask=images.labels[index] == Label.ARM,
                keypoints=_keypoints(camera, transform(camera_from_base, points[index])),
                state=states[index],
                joints=poses.joints[index] if self._has_arm else np.zeros(0),
            )
            yield Frame(images.rgb[index], images.depth[index], camera, instances, labels)

    def _poses(self, moments: np.ndarray) -> WorkcellPoses:
        """The poses of ascending moments (n,). They are made in blocks, of which the last is kept."""
        blocks, indices = np.divmod(moments, _EPISODES_PER_BLOCK * self._config.scene.pixels.frames_per_episode)
        selections = [self._block_poses(block).select(indices[blocks == block]) for block in np.unique(blocks).tolist()]
        return WorkcellPoses.concatenate(selections)

    def _block_poses(self, block: int) -> WorkcellPoses:
        if self._block is None or self._block[0] != block:
            ranges = self._config.scene.pixels
            rng = np.random.default_rng([self._config.seed, EPISODE_STREAM, block])
            if self._task is None:
                poses = random_poses(self._workcell, _EPISODES_PER_BLOCK * ranges.frames_per_episode, rng)
            else:
                poses = demonstration_poses(self._workcell, self._task, _EPISODES_PER_BLOCK, ranges, rng)
            self._block = (block, poses)
        return self._block[1]


class WorkcellBackend(Warp):
    """Gives a render job the frames of `WorkcellFrames`."""

    def __init__(self, workcell: Workcell, task: Task | None, config: RenderConfig) -> None:
        super().__init__()
        self._workcell = workcell
        self._task = task
        self.title = self.title.replace("MuJoCo Warp", "the rasterizer")
        self.inputs = BackendInputs(
            backend="rasterizer",
            workcell=_describe(workcell, task, config).to_stored(),
            task=None if task is None else to_stored(task),
            arm=_fingerprint_arm(workcell) if _has_arm(workcell, task) else None,
        )

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        yield WorkcellFrames(self._workcell, self._task, config, gpu=worker_index).frames


def _has_arm(workcell: Workcell, task: Task | None) -> bool:
    """Without a task, the built-in arm is drawn only if it carries a camera."""
    return task is not None or workcell.config.robot is not None or any(camera.link for camera in workcell.cameras)


def _describe(workcell: Workcell, task: Task | None, config: RenderConfig) -> WorkcellInfo:
    cameras = cameras_at(workcell, frame_size(workcell.camera, config.scene.pixels.width))
    return workcell_info(workcell, cameras, _has_arm(workcell, task))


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


def _manifest_assets(config: RenderConfig, mesh: Mesh) -> Assets:
    """What the job takes checksums of. Procedural textures need none, and each worker makes its own."""
    materials = config.scene.materials
    if materials.texture_folder is None:
        return make_assets(mesh, np.zeros((0, SIZE, SIZE, 3), np.uint8))
    return make_assets(mesh, make_textures(materials, np.random.default_rng([config.seed, TEXTURE_STREAM])))


def _keypoints(camera: Camera, points: np.ndarray) -> np.ndarray:
    """`WorkcellLabels.keypoints` (K, 3) of points (K, 3) in the camera's frame, which are NaN if they are absent."""
    keypoints = np.full(points.shape, np.nan)
    in_front = points[:, 2] > 0
    if in_front.any():
        keypoints[in_front, :2] = camera.project(points[in_front])
        keypoints[in_front, 2] = points[in_front, 2]
    return keypoints
