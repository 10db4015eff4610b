"""Draws and labels the whole frames of a workcell's cameras, by number."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from perception.formats.bop import Frame, Instance
from perception.formats.workcell_labels import WorkcellInfo, WorkcellLabels
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, transform
from perception.render.config import RenderConfig
from perception.render.frame_generator import batches
from perception.render.random_streams import (
    APPEARANCE_STREAM,
    EPISODE_STREAM,
    FRAME_STREAM,
    TEXTURE_STREAM,
)
from perception.render.rasterizer import Label
from perception.robot.envs.batch_renderer import BatchRenderer, CameraImages, cameras_at, frame_size
from perception.robot.envs.demonstrations import demonstration_poses, random_poses
from perception.robot.envs.workcell_state import WorkcellPoses, state_labels, workcell_info
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.scene.description import Scene

_EPISODES_PER_BLOCK = 50  # They are simulated together. Changing it would change every dataset.
_FRAMES_PER_BATCH = 50


class FrameBatch(NamedTuple):
    """What decides n frames. Each has the renderer's environment of its own index."""

    numbers: np.ndarray
    """(n,)"""
    camera_indices: np.ndarray
    """(n,)"""
    poses: WorkcellPoses
    has_part: np.ndarray
    """(n,) bool"""
    scenes: list[Scene]
    noise_rngs: list[np.random.Generator]


class WorkcellFrames:
    """Draws labelled frames by number. A frame depends only on the workcell, the task, the config and its number.

    Consecutive frames are a scene's appearances, and consecutive scenes are one moment from each camera in turn.
    """

    def __init__(
        self, workcell: Workcell, task: Task | None, config: RenderConfig, gpu: int = 0, batch: int = _FRAMES_PER_BATCH
    ) -> None:
        self._batch_size = batch
        self._workcell = workcell
        self._task = task
        self._config = config
        self._has_arm = shows_arm(workcell, task)
        self.info = describe_frames(workcell, task, config)
        texture_rng = np.random.default_rng([config.seed, TEXTURE_STREAM])
        self._renderer = BatchRenderer(workcell, config.scene, batch, texture_rng, draws_arm=self._has_arm, gpu=gpu)
        self._block: tuple[int, WorkcellPoses] | None = None

    def frames(self, numbers: range) -> Iterator[Frame]:
        for batch_numbers in batches(numbers, self._batch_size):
            yield from self._draw(self._sample(np.array(batch_numbers)))

    def _sample(self, numbers: np.ndarray) -> FrameBatch:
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
        return FrameBatch(numbers, camera_indices, poses, has_part, scenes, appearance_rngs)

    def _draw(self, batch: FrameBatch) -> list[Frame]:
        frames: dict[int, Frame] = {}
        for camera_index in np.unique(batch.camera_indices).tolist():
            slots = np.flatnonzero(batch.camera_indices == camera_index)
            rngs = [batch.noise_rngs[slot] for slot in slots]
            images = self._renderer.render_poses(slots, batch.poses.select(slots), camera_index, rngs)
            frames.update(zip(slots.tolist(), self._labelled_frames(batch, slots, images), strict=True))
        return [frames[slot] for slot in sorted(frames)]

    def _labelled_frames(self, batch: FrameBatch, slots: np.ndarray, images: CameraImages) -> Iterator[Frame]:
        """`slots` (m,) are frames of one camera, and `images` show them."""
        renderer = self._renderer
        camera_index = int(batch.camera_indices[slots[0]])
        poses = batch.poses.select(slots)
        has_part = batch.has_part[slots]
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


def shows_arm(workcell: Workcell, task: Task | None) -> bool:
    """Without a task, the built-in arm is drawn only if it carries a camera."""
    return task is not None or workcell.config.robot is not None or any(camera.link for camera in workcell.cameras)


def describe_frames(workcell: Workcell, task: Task | None, config: RenderConfig) -> WorkcellInfo:
    cameras = cameras_at(workcell, frame_size(workcell.camera, config.scene.pixels.width))
    return workcell_info(workcell, cameras, shows_arm(workcell, task))


def _keypoints(camera: Camera, points: np.ndarray) -> np.ndarray:
    """`WorkcellLabels.keypoints` (K, 3) of points (K, 3) in the camera's frame, which are NaN if they are absent."""
    keypoints = np.full(points.shape, np.nan)
    in_front = points[:, 2] > 0
    if in_front.any():
        keypoints[in_front, :2] = camera.project(points[in_front])
        keypoints[in_front, 2] = points[in_front, 2]
    return keypoints
