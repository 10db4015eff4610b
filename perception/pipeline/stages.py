"""The work of each stage of a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback

from perception.console import track
from perception.data.photos import Photo, list_photos, load_photos
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.sweep import sweep_policy
from perception.formats.bop import write_scene
from perception.formats.cameras import read_camera, write_camera
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import merged, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.depth import depth_files
from perception.formats.images import write_image
from perception.formats.lenses import photos_camera
from perception.geometry.camera import Camera
from perception.pipeline.folder import RunFolder
from perception.policy.config import PolicyConfig, make_policy_config
from perception.policy.train import train_policy
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import Workcell
from perception.training.cli import run_command


def _stand_in_count(run: RunFolder) -> int:
    return (run.simulated and run.config.counts.photos) or int(np.clip(3 * run.config.minutes, 8, 40))


def render_held_out_scene(run: RunFolder, stage: WorkcellRenderer, rng: np.random.Generator) -> None:
    count = _stand_in_count(run)
    write_scene(run.held_out_scene, (stage.snapshot(rng) for _ in track(range(count), "Simulating a scene", count)))


def render_held_out_photos(run: RunFolder, workcell: Workcell) -> None:
    """Unlabelled photos to adapt to, and a labelled scene of others for scoring."""
    rng, count = np.random.default_rng([run.config.render.seed, 6]), _stand_in_count(run)
    stage = WorkcellRenderer(workcell, None, rng)
    for number in track(range(count), "Taking stand-in photos", count):
        write_image(run.photos / f"{number:06d}.jpg", stage.snapshot(rng).rgb)
    render_held_out_scene(run, stage, rng)
    write_camera(run.camera, stage.workcell.camera)  # Last, so that it marks the stage as done.


def own_stage(run: RunFolder, rng: np.random.Generator) -> WorkcellRenderer:
    """A finished run's cell, in simulation."""
    if run.config.task != "none":
        return WorkcellRenderer(StoredPolicy(run / "policy.onnx").workcell, None, rng)
    policy, mesh = policy_config(run), Dataset(run.dataset).mesh
    return WorkcellRenderer(
        lay_out_workcell(policy.workcell, policy.task, mesh, read_camera(run.sized_camera), checks=False), None, rng
    )


def own_camera(run: RunFolder) -> Camera:
    return photos_camera(run.camera, list_photos(run.photos))


def own_photos(run: RunFolder, most: int) -> list[Photo]:
    return load_photos(run.photos, own_camera(run), most, depth_files(run.config.inputs, run.camera))


def fit_encoder(
    run: RunFolder, dataset: Path, out: Path, steps: int, photos: int, callbacks: Sequence[Callback]
) -> Path:
    real = None if run.config.source_only else str(run.photos)
    paths = {"synthetic": str(dataset), "real": real, "camera": str(run.camera)}
    config = merged(
        {"seed_everything": run.config.render.seed, "data": {"seed": run.config.render.seed}},
        merged(
            run.config.fit,
            {
                "trainer": {"max_steps": steps, "default_root_dir": str(out)},
                "data": paths | {"photos": {"max_photos": photos}},
            },
        ),
    )
    write_yaml(out / "fit.yaml", config)
    return run_command(["fit", "-c", str(out / "fit.yaml")], callbacks)


def policy_config(run: RunFolder) -> PolicyConfig:
    paths = {"encoder": run / "encoder.onnx", "dataset": run.dataset, "camera": run.sized_camera, "out": run / "policy"}
    iterations = run.config.counts.policy_iterations
    values = {"seed": run.config.render.seed, **run.config.policy, **paths}
    values = merged(values, {"task": {"name": run.config.task}} if run.config.task != "none" else {})
    return make_policy_config(values | ({"iterations": iterations} if iterations else {}), "the config", "policy.")


def train_own_policy(run: RunFolder) -> dict[str, Any]:
    stored = read_checkpoint(train_policy(policy_config(run)))
    return {"success_percent": stored["success"], "earlier_success": stored.get("earlier_success", {})}


def sweep_episodes(episodes: int) -> int:
    """For each point of the sweep, in a run that scores its policy on `episodes`."""
    return int(np.clip(episodes, 8, 20))


def sweep(run: RunFolder) -> dict[str, Any]:
    episodes = sweep_episodes(run.config.counts.episodes or 0)
    return sweep_policy(run / "policy.onnx", episodes, run.config.render.seed, run.pictures / "sweep.png")
