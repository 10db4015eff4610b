"""Short clips of a LeRobot dataset's episodes, with the joint readings around them."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.joint_logs import JointLog
from perception.formats.lerobot.dataset import Episode, LeRobotDataset
from perception.formats.lerobot.frames import episodes_with_frames, read_episode_frames
from perception.formats.lerobot.joints import ArmChoice, read_arm_logs
from perception.geometry.camera import Camera

CLIP_LENGTH = 5
MIDDLE = CLIP_LENGTH // 2
_FRAME_SPACING = 0.2  # Seconds.
_MAX_KEY_FRAME_WIDTH = 400  # In more pixels, a low-cost arm's backlash would put its edges out of reach.


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray
    """(CLIP_LENGTH, H, W, 3) uint8 RGB at the encoder's size."""
    key_frame: np.ndarray
    """The middle one, with more pixels."""
    times: np.ndarray
    """(CLIP_LENGTH,) seconds into the episode."""
    log: JointLog
    """Of the whole episode."""

    @cached_property
    def _readings_by_joint(self) -> np.ndarray:
        return np.ascontiguousarray(self.log.position.T)

    def joints(self, camera_delay: float) -> np.ndarray:
        """(CLIP_LENGTH, J) the readings when the frames were exposed, if frames are that many seconds late."""
        exposure_times = self.times - camera_delay
        return np.transpose([np.interp(exposure_times, self.log.time, joint) for joint in self._readings_by_joint])


def read_clips(
    dataset: LeRobotDataset, joints: list[str], arm: ArmChoice, camera: Camera, size: tuple[int, int], max_count: int
) -> list[Clip]:
    """Reads up to `max_count` clips that do not overlap, evenly spread. `size` is the encoder's width and height."""
    logs = read_arm_logs(dataset, joints, arm)
    missing = [name for name in joints if name not in logs[0].joints]
    require(not missing, f"{dataset.folder} has no {', '.join(missing)}. Give episodes of the workcell's own arm.")
    log_by_episode = {episode.index: log for episode, log in zip(dataset.episodes, logs, strict=True)}
    key = dataset.choose_camera()
    stride = max(1, round(_FRAME_SPACING * dataset.fps))
    candidates: list[tuple[Episode, np.ndarray]] = []
    for episode in episodes_with_frames(dataset, key):
        rows = np.arange(0, len(episode.time), stride)
        whole_clips = rows[: len(rows) - len(rows) % CLIP_LENGTH].reshape(-1, CLIP_LENGTH)
        candidates += [(episode, clip_rows) for clip_rows in whole_clips]
    require(candidates, f"No episode of {dataset.folder} lasts {CLIP_LENGTH * _FRAME_SPACING:g} s. Record longer ones.")

    clips = []
    chosen = np.unique(np.linspace(0, len(candidates) - 1, max_count).round().astype(int))
    for index in track(chosen, "Reading the episodes", len(chosen)):
        episode, rows = candidates[index]
        images = list(read_episode_frames(dataset, key, episode, rows))
        height, width = images[0].shape[:2]
        require(
            camera.has_aspect_ratio_of(width, height),
            f"The frames of {dataset.folder} are {width}x{height}, and the workcell's camera is "
            f"{camera.width}x{camera.height}. Render with this camera's calibration, as --camera.",
        )
        scale = min(1, _MAX_KEY_FRAME_WIDTH / width)
        key_frame = _resized(images[MIDDLE], (round(scale * width), round(scale * height)))
        log = log_by_episode[episode.index]
        clips.append(Clip(np.array([_resized(image, size) for image in images]), key_frame, log.time[rows], log))
    return clips


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
