"""Pictures and a video of a pixel policy's episodes, made of the frames that the policy itself was given."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.images import write_image
from perception.formats.recordings import write_video
from perception.geometry.drawing import GREEN, contact_sheet, draw_caption, draw_point
from perception.geometry.poses import invert, transform
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.runtime.control.onnx_policy import PolicyStep

_PICTURE_WIDTH = 384  # Pixels.
_FRAMES_IN_SUMMARY = 4
_EPISODES_IN_VIDEO = 3


class _Moment(NamedTuple):
    """One control step of the n recorded episodes."""

    frames: list[np.ndarray]
    """(n, H, W, 3) for each camera."""
    part_centres: np.ndarray
    """(n, 3) as the policy estimated them, in the base frame. NaN until it has seen the part."""


class EpisodeRecorder:
    """Keeps the first episode of up to `count` environments."""

    def __init__(self, policy: StoredPolicy, count: int) -> None:
        self._task = policy.task
        self._cameras = policy.workcell.cameras
        self._count = count
        self._moments: list[_Moment] = []

    def record(self, episodes: PixelEpisodes, step: PolicyStep) -> None:
        if self._count and len(self._moments) < self._task.steps:
            self._count = min(self._count, episodes.environment.num_envs)
            centres = np.where(step.has_seen_part[:, None], step.part_centre, np.nan)
            self._moments.append(_Moment([frames[: self._count].copy() for frames in episodes.frames], centres))

    def write_pictures(self, folder: Path, outcomes: Sequence[Outcome]) -> None:
        """One picture an episode, with a row of evenly spaced frames for each camera."""
        steps = np.linspace(0, self._task.steps - 1, _FRAMES_IN_SUMMARY).round().astype(int).tolist()
        for episode, outcome in enumerate(outcomes[: self._count]):
            result = "succeeds" if outcome.succeeded else "fails"
            captions = [f"{step / self._task.control_hz:.1f} s" for step in steps]
            captions[-1] = f"{result}, {outcome.miss * 100:.1f} cm from the goal"
            pictures = [
                self._draw(episode, step, camera_index, caption)
                for camera_index in range(len(self._cameras))
                for step, caption in zip(steps, captions, strict=True)
            ]
            height, width = pictures[0].shape[:2]
            write_image(folder / f"{episode:06d}.jpg", contact_sheet(pictures, len(steps), width, height))

    def write_video(self, path: Path) -> None:
        """The first episodes one after the other, with the cameras side by side."""
        frames = []
        for episode in range(min(self._count, _EPISODES_IN_VIDEO)):
            for step in range(0, self._task.steps, self._task.steps_per_frame):
                views = [self._draw(episode, step, index, f"episode {episode}") for index in range(len(self._cameras))]
                frames.append(np.hstack(views))
        if frames:
            write_video(path, frames, self._task.control_hz / self._task.steps_per_frame)

    def _draw(self, episode: int, step: int, camera_index: int, caption: str) -> np.ndarray:
        moment = self._moments[step]
        frame = moment.frames[camera_index][episode]
        height = 2 * round(_PICTURE_WIDTH * frame.shape[0] / frame.shape[1] / 2)  # A video's sides must be even.
        picture = cv2.resize(frame, (_PICTURE_WIDTH, height))
        mounted = self._cameras[camera_index]
        centre = moment.part_centres[episode]
        if mounted.link is None and np.isfinite(centre).all():
            camera = mounted.camera.resized(_PICTURE_WIDTH, height)
            draw_point(picture, transform(invert(mounted.mount_from_camera), centre), camera, GREEN)
        draw_caption(picture, caption)
        return picture
