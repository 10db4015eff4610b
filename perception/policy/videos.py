"""Records one environment's episodes during training, and draws a few of them as videos.

Recording only copies the true state, so it neither slows training nor draws on its random streams.
"""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from perception.formats.recordings import write_video
from perception.geometry.drawing import GREEN, MAGENTA, WHITE, Colour, contact_sheet
from perception.geometry.poses import invert, transform
from perception.robot.envs.batch_renderer import BatchRenderer, frame_size
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.workcell_state import WorkcellPoses
from perception.robot.model.workcell import Workcell

_RENDER_WIDTH = 240  # Pixels. Rendering is the whole cost of a video.
_VIDEO_WIDTH = 480
_VIDEO_HZ = 10.0
_STRIP_FRAMES = 4
_LINE_HEIGHT = 18  # Pixels.
_BLUE: Colour = (90, 190, 255)


class RecordedStep(NamedTuple):
    """One environment after a control step. Points are (3,), in metres in the base frame."""

    poses: WorkcellPoses
    """Of that one environment."""
    tool: np.ndarray
    goal: np.ndarray
    estimated_goal: np.ndarray | None
    """Where the policy took the goal to be, or None while it had not seen the part."""
    reward: float


class RecordedEpisode(NamedTuple):
    steps: list[RecordedStep]
    outcome: Outcome


class VideoWriter:
    """Draws recorded episodes from the workcell's first camera, and writes them to `folder`."""

    def __init__(self, workcell: Workcell, control_hz: float, folder: Path) -> None:
        self._workcell = workcell
        self._control_hz = control_hz
        self._folder = folder
        self._rng = np.random.default_rng(0)

    @cached_property
    def _renderer(self) -> BatchRenderer:
        return BatchRenderer(self._workcell, None, 1, self._rng, size=frame_size(self._workcell.camera, _RENDER_WIDTH))

    def write(self, episode: RecordedEpisode, stage: str, iteration: int) -> np.ndarray:
        """Writes STAGE_ITERATION.mp4, and returns a strip of a few of its frames as one RGB image."""
        stride = max(1, round(self._control_hz / _VIDEO_HZ))
        env_ids = np.zeros(1, int)
        self._renderer.reset(env_ids, episode.steps[0].poses.base_from_part, self._rng)
        result = "success" if episode.outcome.succeeded else f"missed by {episode.outcome.miss * 100:.1f} cm"

        frames = []
        for index in sorted(range(len(episode.steps) - 1, -1, -stride)):
            step = episode.steps[index]
            image = self._renderer.render_poses(env_ids, step.poses).rgb[0]
            captions = [
                f"{stage}, iteration {iteration}: {result}",
                f"{(index + 1) / self._control_hz:.1f} s, reward {step.reward:.2f}",
            ]
            frames.append(self._annotate(image, step, captions))
        write_video(self._folder / f"{stage}_{iteration:04d}.mp4", frames, self._control_hz / stride)

        strip_indices = np.linspace(0, len(frames) - 1, _STRIP_FRAMES).round().astype(int)
        return contact_sheet([frames[index] for index in strip_indices], _STRIP_FRAMES, _VIDEO_WIDTH)

    def _annotate(self, image: np.ndarray, step: RecordedStep, captions: list[str]) -> np.ndarray:
        """Enlarges a frame, marks the step's points in it, and adds the captions and the legend below."""
        camera = self._workcell.camera.scaled(_VIDEO_WIDTH / self._workcell.camera.width)
        picture = cv2.resize(image, (camera.width, camera.height), interpolation=cv2.INTER_CUBIC)
        camera_from_base = invert(self._workcell.base_from_camera(step.poses.joints[0]))
        panel = np.zeros((_LINE_HEIGHT * (len(captions) + 1) + 6, camera.width, 3), np.uint8)
        for line, caption in enumerate(captions, start=1):
            _draw_text(panel, caption, (6, line * _LINE_HEIGHT - 2), WHITE)

        markers = [
            ("tool", step.tool, _BLUE, cv2.MARKER_DIAMOND),
            ("true goal" if self._workcell.goal is None else "true part", step.goal, GREEN, cv2.MARKER_CROSS),
            ("policy's estimate", step.estimated_goal, MAGENTA, cv2.MARKER_TILTED_CROSS),
        ]
        legend_y = len(panel) - _LINE_HEIGHT // 2 - 4
        for column, (name, point, colour, shape) in enumerate(markers):
            legend_x = 12 + column * camera.width // 4
            cv2.drawMarker(panel, (legend_x, legend_y), colour, shape, 10, 2)
            _draw_text(panel, name, (legend_x + 12, legend_y + 4), colour)
            if point is None:
                continue
            point_in_camera = transform(camera_from_base, point[None])
            if point_in_camera[0, 2] > 0:
                x, y = camera.project(point_in_camera)[0].clip(-_VIDEO_WIDTH, 10 * _VIDEO_WIDTH)
                cv2.drawMarker(picture, (round(x), round(y)), colour, shape, 12, 2)
        return np.vstack([picture, panel])


def is_video_due(iteration: int, num_iterations: int, num_videos: int) -> bool:
    """Whether `iteration`, which counts from 1, ends one of `num_videos` equal parts of a stage."""
    return iteration * num_videos // num_iterations > (iteration - 1) * num_videos // num_iterations


def _draw_text(image: np.ndarray, text: str, origin: tuple[int, int], colour: Colour) -> None:
    cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.45, colour, 1, cv2.LINE_AA)
