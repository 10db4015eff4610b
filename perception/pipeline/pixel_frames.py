"""The frames of the held-out simulated camera, in a run with `--observation pixels`."""

from dataclasses import replace

import cv2

from perception.console import track
from perception.formats.cameras import write_camera
from perception.formats.images import write_image
from perception.geometry.views import SIZE_MULTIPLE
from perception.pipeline.folder import RunFolder
from perception.pipeline.held_out import photo_count
from perception.pipeline.pixel_counts import HELD_OUT_FRAMES
from perception.pipeline.stage_configs import policy_config
from perception.render.backends import Backend
from perception.render.config import RenderConfig
from perception.robot.envs.pixel_dataset import render_workcell_dataset, workcell_backend
from perception.robot.envs.workcell_frames import WorkcellFrames
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task

# Added to the run's seed, so that the three sets share no scene.
_PHOTO_SEED_OFFSET = 1_000_003
_TEST_SEED_OFFSET = 2_000_003


def run_task(run: RunFolder) -> Task | None:
    """The task that the arm does in the frames. With None, they show no arm."""
    return policy_config(run).task if run.config.has_policy else None


def dataset_backend(run: RunFolder, workcell: Workcell, backend: Backend) -> Backend:
    """One of the registry's back ends, for the kind of dataset that the run has."""
    return workcell_backend(backend, workcell, run_task(run), run.config.render) if run.config.reads_pixels else backend


def render_held_out_dataset(run: RunFolder, workcell: Workcell) -> None:
    """Writes the labelled frames on which the encoder is scored."""
    assert run.config.counts.frames
    config = _held_out(run.config.render, _TEST_SEED_OFFSET)
    frames = min(HELD_OUT_FRAMES, run.config.counts.frames)
    render_workcell_dataset(config, frames, run.held_out_dataset, workcell, run_task(run), workers=1)


def render_held_out_frames(run: RunFolder, workcell: Workcell) -> None:
    """Writes unlabelled photos from the first camera, at its full size, which take the place of real ones."""
    camera = workcell.camera
    config = _held_out(run.config.render, _PHOTO_SEED_OFFSET, camera.width // SIZE_MULTIPLE * SIZE_MULTIPLE)
    count = photo_count(run)
    frames = WorkcellFrames(workcell, run_task(run), config).frames(range(count * len(workcell.cameras)))
    images = (frame.rgb for frame in frames if frame.workcell and frame.workcell.camera_index == 0)
    for number, rgb in track(enumerate(images), "Rendering unlabelled photos", count):
        write_image(run.photos / f"{number:06d}.jpg", cv2.resize(rgb, (camera.width, camera.height)))
    write_camera(run.camera, camera)  # Last, so that it marks the stage as done.


def _held_out(config: RenderConfig, seed_offset: int, width: int | None = None) -> RenderConfig:
    """The held-out simulated camera, in one room for all of a run's frames, as a real camera would be."""
    pixels = config.scene.pixels
    pixels = replace(pixels, appearance="held_out", room_seed=config.seed, width=width or pixels.width)
    return replace(config, seed=config.seed + seed_offset, appearances=1, scene=replace(config.scene, pixels=pixels))
