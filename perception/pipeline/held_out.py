"""Photos from the held-out simulated camera, which take the place of real ones in the demo."""

import numpy as np

from perception.console import track
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.bop import write_scene
from perception.formats.cameras import read_camera, write_camera
from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.pipeline.folder import RunFolder
from perception.pipeline.stage_configs import policy_config
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import Workcell

_HELD_OUT_STREAM = 6


def photo_count(run: RunFolder) -> int:
    """How many photos the held-out simulated camera takes."""
    if run.simulated and run.config.counts.photos:
        return run.config.counts.photos
    return int(np.clip(3 * run.config.minutes, 8, 40))


def _write_labelled_scene(run: RunFolder, renderer: WorkcellRenderer, rng: np.random.Generator) -> None:
    count = photo_count(run)
    frames = (renderer.snapshot(rng) for _ in track(range(count), "Rendering a labelled scene", count))
    write_scene(run.held_out_scene, frames, [renderer.workcell.part])


def render_held_out_photos(run: RunFolder, workcell: Workcell) -> None:
    """Writes unlabelled photos to adapt to, and a labelled scene of other frames to score on."""
    rng = np.random.default_rng([run.seed, _HELD_OUT_STREAM])
    renderer = WorkcellRenderer(workcell, None, rng)
    count = photo_count(run)
    for number in track(range(count), "Rendering unlabelled photos", count):
        write_image(run.photos / f"{number:06d}.jpg", renderer.snapshot(rng).rgb)
    _write_labelled_scene(run, renderer, rng)
    write_camera(run.camera, workcell.camera)  # Last, so that it marks the stage as done.


def render_held_out_scene(run: RunFolder) -> None:
    """Writes only the labelled scene, for a finished run on real photos."""
    if run.config.has_policy:
        workcell = StoredPolicy(run.policy_onnx).workcell
    else:
        policy = policy_config(run)
        mesh = Dataset(run.dataset).mesh
        workcell = lay_out_workcell(policy.workcell, policy.task, mesh, read_camera(run.sized_camera), checks=False)
    rng = np.random.default_rng([run.seed, _HELD_OUT_STREAM])
    _write_labelled_scene(run, WorkcellRenderer(workcell, None, rng), rng)
