"""Times a little rendering, training and simulation, so that a run can be planned for this machine."""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer

from perception.console import quiet
from perception.formats.configs import merged
from perception.formats.images import encode_image
from perception.machine import cpu_has_bfloat16
from perception.pipeline.config import Counts
from perception.pipeline.folder import RunFolder
from perception.pipeline.pixel_frames import dataset_backend, run_task
from perception.pipeline.stage_configs import fit_config, policy_config
from perception.render.backends import Backend, Warp
from perception.render.frame_generator import FrameGenerator
from perception.render.job import render_dataset
from perception.render.warp_renderer import cuda_devices
from perception.robot.envs.pixel_dataset import render_workcell_dataset
from perception.robot.envs.preflight import expert_rollout
from perception.robot.envs.workcell_frames import WorkcellFrames
from perception.robot.model.workcell import Workcell
from perception.robot.sim.physics import Backend as PhysicsBackend
from perception.robot.tasks import Task
from perception.scene.assets import Assets
from perception.training.fit import fit

_FRAMES = 64
_WHOLE_FRAMES = 128
_PHOTOS = 4
_NUM_ENVS = 128
_WARM_UP_STEPS = 5
_FRACTION_OF_THE_RUN = 0.012
_MAX_TRAINING_SECONDS = 40.0
_BFLOAT16_TIME = 0.65  # Of the same step in float32.
_LAPTOP_SECONDS_PER_IMAGE = 0.012


@dataclass(frozen=True)
class Speeds:
    """All in seconds."""

    pixel: float
    """To render and label one pixel, in one process. A whole frame counts as a square of its width."""
    step: float
    """For one training step of the encoder."""
    image: float
    """To train on one image on the CPU in bfloat16. It is the unit of the work that is not timed."""
    env_step: float = 0.0
    """For one control step of one environment among many, on the CPU."""
    training_env_step: float | None = None
    """The same, if the policy may train on another physics back end."""
    frame: float | None = None
    """For one frame of the dataset, if another renderer than the timed one draws it."""


class _StepTimer(Callback):
    """Stops training after `seconds`, once there are enough steps to average."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._times = [time.monotonic()]
        self.images_per_step = 1

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: Any) -> None:
        self._times.append(time.monotonic())
        self.images_per_step = len(batch["image"])
        has_enough_steps = len(self._times) > 2 * _WARM_UP_STEPS
        trainer.should_stop = has_enough_steps and self._times[-1] - self._times[0] > self._seconds

    @property
    def seconds_per_step(self) -> float:
        first = min(_WARM_UP_STEPS, len(self._times) - 2)  # Training may have diverged during the warm-up.
        return float(np.diff(self._times[first:]).mean())


def measure_speeds(run: RunFolder, assets: Assets, workcell: Workcell, backend: Backend) -> Speeds:
    """`backend` is the one that will draw the run's dataset."""
    pixel = _time_whole_frames(run, workcell) if run.config.reads_pixels else _time_crops(run, assets)
    timer = _time_training(run, assets, workcell)
    image = timer.seconds_per_step / timer.images_per_step
    if cuda_devices():  # A step on a GPU says nothing of the stages that run on the CPU.
        image = _LAPTOP_SECONDS_PER_IMAGE
    elif not cpu_has_bfloat16():  # The other stages gain nothing from bfloat16.
        image *= _BFLOAT16_TIME
    speeds = Speeds(pixel, timer.seconds_per_step, image)
    if not isinstance(backend, Warp):
        speeds = replace(
            speeds, frame=dataset_backend(run, workcell, backend).seconds_per_frame(run.config.render, assets)
        )
    if not run.config.has_policy:
        return speeds
    policy = policy_config(run)
    speeds = replace(speeds, env_step=_time_simulation(workcell, policy.task, _NUM_ENVS, "batch"))
    if policy.physics == "warp" or (policy.physics == "auto" and cuda_devices()):
        seconds = _time_simulation(workcell, policy.task, policy.ppo.num_envs, policy.physics)
        speeds = replace(speeds, training_env_step=seconds)
    return speeds


def _time_crops(run: RunFolder, assets: Assets) -> float:
    generator = FrameGenerator(run.config.render, assets)
    list(generator.frames(range(1)))  # Compiles the kernels, the first time on a machine.
    frames = max(_FRAMES, generator.batch)
    started = time.monotonic()
    list(generator.frames(range(frames)))
    return (time.monotonic() - started) / frames / run.config.render.scene.view.size**2


def _time_whole_frames(run: RunFolder, workcell: Workcell) -> float:
    generator = WorkcellFrames(workcell, run_task(run), run.config.render)
    list(generator.frames(range(1)))  # Compiles the kernels, the first time on a machine.
    started = time.monotonic()
    for frame in generator.frames(range(_WHOLE_FRAMES)):
        encode_image(frame.rgb, ".png")  # Storing a small frame takes about as long as drawing it.
    return (time.monotonic() - started) / _WHOLE_FRAMES / run.config.render.scene.pixels.width**2


def _time_training(run: RunFolder, assets: Assets, workcell: Workcell) -> _StepTimer:
    # With no pseudo-labelling round to wait for, the photos are mixed in from the first step, as in most of a run.
    overrides = merged(run.config.fit, {"data": {"photos": {"pseudo_label_rounds": []}}})
    probe = RunFolder(run.root, replace(run.config, fit=overrides, counts=Counts(steps=10**6, photos=_PHOTOS)))
    seconds = min(_MAX_TRAINING_SECONDS, _FRACTION_OF_THE_RUN * 60 * run.config.minutes)
    if run.config.counts.steps:  # No count of steps will be planned from it, so the fewest steps will do.
        seconds = 0.0
    with tempfile.TemporaryDirectory() as scratch, quiet():
        dataset = Path(scratch, "data")
        if run.config.reads_pixels:
            render_workcell_dataset(run.config.render, _FRAMES, dataset, workcell, run_task(run), workers=1)
        else:
            render_dataset(run.config.render, _FRAMES, dataset, workers=1, assets=assets)
        timer = _StepTimer(seconds)
        fit(fit_config(probe, dataset, Path(scratch, "fit")), [timer])
    return timer


def _time_simulation(workcell: Workcell, task: Task, num_envs: int, physics: PhysicsBackend) -> float:
    rollout = expert_rollout(workcell, task, num_envs, np.random.default_rng(0), physics)
    times = [time.monotonic() for _ in rollout]
    return float(np.diff(times[1:]).mean() / num_envs)  # The first step may compile kernels.
