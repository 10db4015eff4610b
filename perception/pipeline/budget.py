"""Turns minutes into counts, from a short measurement of this machine."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer

from perception.adapt.mix import PhotoConfig
from perception.console import quiet
from perception.formats.configs import merged
from perception.machine import cores, cpu_has_bfloat16
from perception.pipeline.config import Counts
from perception.pipeline.folder import RunFolder
from perception.pipeline.stages import fit_encoder, policy_config, sweep_episodes
from perception.pipeline.unlabelled_evaluation import GAP_IMAGES
from perception.render.frame_generator import FrameGenerator
from perception.render.job import render_dataset
from perception.render.warp_backend import cuda_devices
from perception.robot.envs.preflight import expert_rollout
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.scene.assets import Assets
from perception.training.divergence import Diverged
from perception.training.optimizer import DECAY_FROM

_PROBE_FRAMES, _PROBE_ARMS, _SETTLING_STEPS = 64, 128, 5
_PROBE_SHARE, _LONGEST_PROBE = 0.012, 40.0
# Costs of what the probe does not run, in units of what it does: the time to train on one image on a CPU.
_TORCH_LOCATE, _ONNX_LOCATE, _PPO_ITERATION, _EXPORT, _GAP_IMAGE = 26, 17, 30, 1400, 5
_BFLOAT16_TIME = 0.65  # Of a step in float32.
_WITH_SCORING = 1.4
_LATER_SURVEYS = 1.3  # Against the first: they find more, and each find is refined and redrawn.
_CELL_PIXEL = 1.1  # Against a pixel of a training view: less of it is part, but it goes through the stand-in sensor.
_WORKER_EFFICIENCY = 0.85
_RENDER_SHARE = 0.12  # Of the time that rendering and training have between them.
_MARGIN = 0.03
_REVISE_AT = 0.2
_EARLIEST_CUT = 0.85  # Before the learning rate has mostly fallen, stopping would waste the whole training.
_SWEEP_POINTS, _ARMS_OF_OVERHEAD = 110, 20  # A step of a few arms costs as much as if there were this many more.


@dataclass(frozen=True)
class Speeds:
    """Seconds."""

    pixel: float
    """To render and label one pixel, in one process."""
    step: float
    image: float
    """To train on one image in bfloat16."""


class _Stopwatch(Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.times, self.images = [time.monotonic()], 1

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: Any) -> None:
        self.times.append(time.monotonic())
        self.images = len(batch["image"])
        trainer.should_stop = len(self.times) > 2 * _SETTLING_STEPS and self.times[-1] - self.times[0] > self._seconds


def probe(run: RunFolder, assets: Assets) -> Speeds:
    render = run.config.render
    studio = FrameGenerator(render, assets)
    list(studio.frames(range(1)))  # Compiles the kernels, the first time on a machine.
    frames, started = max(_PROBE_FRAMES, studio.batch), time.monotonic()
    list(studio.frames(range(frames)))
    pixel = (time.monotonic() - started) / frames / render.scene.view.size**2
    watch = _Stopwatch(min(_LONGEST_PROBE, _PROBE_SHARE * 60 * run.config.minutes))
    with tempfile.TemporaryDirectory() as scratch, quiet():
        render_dataset(render, _PROBE_FRAMES, Path(scratch, "data"), workers=1, assets=assets)
        # No surveys, so that the photos are mixed in from the first step, as they are for most of a run.
        brief = replace(run.config, fit=merged(run.config.fit, {"data": {"photos": {"pseudo_label_rounds": []}}}))
        with suppress(Diverged):  # The training itself will report that.
            fit_encoder(RunFolder(run.root, brief), Path(scratch, "data"), Path(scratch, "fit"), 10**6, 4, [watch])
    step = float(np.diff(watch.times[min(_SETTLING_STEPS, len(watch.times) - 2) :]).mean())
    # The other stages gain nothing from bfloat16. On a GPU a step says nothing of them, so they get a laptop's figure.
    image = step / watch.images * (1 if cpu_has_bfloat16() else _BFLOAT16_TIME)
    return Speeds(pixel, step, 0.012 if cuda_devices() else image)


def _arm_step(workcell: Workcell, task: Task) -> float:
    """Seconds for a control step of one arm among many."""
    moments = [time.monotonic() for _ in expert_rollout(workcell, task, _PROBE_ARMS, np.random.default_rng(0))]
    return float(np.diff(moments).mean() / _PROBE_ARMS)


class Budget:
    """The seconds that each stage is expected to take."""

    def __init__(self, run: RunFolder, speeds: Speeds, workcell: Workcell, photos: int) -> None:
        self._run, self._speeds, self._photos = run, speeds, photos
        self._cell_frame = speeds.pixel * _CELL_PIXEL * workcell.camera.width * workcell.camera.height
        self._locate = _ONNX_LOCATE * speeds.image
        settings = run.config.fit.get("data", {}).get("photos", {})
        self._most_photos = settings.get("max_photos", PhotoConfig.max_photos)
        self._surveys = (
            [] if run.config.source_only else settings.get("pseudo_label_rounds", PhotoConfig().pseudo_label_rounds)
        )
        self._survey_photo = _WITH_SCORING * _TORCH_LOCATE * speeds.image
        self._policy, self._iteration = policy_config(run), _PPO_ITERATION * speeds.image
        self._arm_step = 0.0 if run.config.task == "none" else _arm_step(workcell, self._policy.task)
        if self._policy.task.grasps or self._policy.workcell.robot:
            self._iteration += self._policy.ppo.num_envs * self._policy.ppo.num_steps_per_env * self._arm_step

    def _episode(self) -> float:
        task = self._policy.task
        return -(-task.steps // task.steps_per_frame) * (self._cell_frame + self._locate)

    def _besides_ppo(self) -> float:
        """The policy's other stages."""
        policy, distil, loop = self._policy, self._policy.distil, self._policy.in_loop
        lessons = {
            "none": 0,
            "script": distil.iterations,
            "privileged": 2 * distil.iterations + distil.teacher_iterations,
        }
        seconds = (
            policy.perception_noise_frames * (self._cell_frame + self._locate)
            + lessons[distil.teacher] * self._iteration
        )
        return seconds + (loop.encoder != "none") * loop.iterations * loop.episodes * self._episode()

    def after_training(self, counts: Counts) -> float:
        assert counts.photos and counts.policy_iterations and counts.episodes
        image = self._speeds.image
        seconds = _EXPORT * image + counts.photos * self._locate * (1.2 + self._run.simulated)
        seconds += (GAP_IMAGES + counts.photos) * _GAP_IMAGE * image
        if self._run.config.task != "none":
            seconds += self._besides_ppo() + _EXPORT * image
            seconds += counts.policy_iterations * self._iteration + counts.episodes * self._episode()
            arms = sweep_episodes(counts.episodes) + _ARMS_OF_OVERHEAD
            seconds += _SWEEP_POINTS * self._policy.task.steps * arms * self._arm_step
        return seconds

    def plan(self, seconds: float) -> Counts:
        """Counts that fill `seconds`. Those that the config gives are kept."""
        given, speeds = self._run.config.counts, self._speeds

        def affordable(share: float, each: float, least: int, most: int) -> int:
            return int(np.clip(share * seconds / each, min(least, most), most))

        surveying = len(self._surveys) * self._survey_photo
        photos = given.photos or affordable(0.08, surveying or 1e-9, 8, min(self._photos, self._most_photos))
        learning, scoring = (0.25, 0.12) if self._policy.task.grasps else (0.15, 0.27)
        iterations = given.policy_iterations or affordable(learning, self._iteration, 20, self._policy.iterations)
        episodes = given.episodes or affordable(scoring, self._episode(), 4, 100)
        fixed = Counts(None, None, photos, iterations, episodes)
        left = seconds * (1 - _MARGIN) - self.after_training(fixed) - photos * surveying
        workers = cuda_devices() or max(1.0, cores() * _WORKER_EFFICIENCY)
        frame = speeds.pixel * self._run.config.render.scene.view.size**2 / workers
        frames = given.frames or max(200, int(round(_RENDER_SHARE * left / frame, -2)))
        steps = given.steps or max(100, int((left - frames * frame) / speeds.step))
        return Counts(**asdict(fixed) | {"frames": frames, "steps": steps})

    def pacer(self, counts: Counts, end: float) -> "Pacer":
        survey = (counts.photos or 0) * self._survey_photo
        return Pacer(end, self._speeds.step, survey, self._surveys, 1.1 * self.after_training(counts))


class Pacer(Callback):
    """Keeps training to its time, on a machine whose speed wanders by more than a short probe shows.

    It stops the training once, a fifth of the way in, with the count that the pace so far allows. The learning
    rate is still on its plateau then, so resuming with that count loses nothing.
    """

    def __init__(self, end: float, step: float, survey: float, surveys: Sequence[float], afterwards: float) -> None:
        """`end` is the run's, and `surveys` are shares of the steps. The rest are expected seconds."""
        self._end, self._step, self._survey, self._surveys, self._afterwards = end, step, survey, surveys, afterwards
        self._times: list[float] = []
        self.revised_steps: int | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        now, step = time.monotonic(), trainer.global_step
        if self.revised_steps is None:
            self._times.append(now)
        if self.revised_steps is None and len(self._times) > 1 and step >= _REVISE_AT * trainer.max_steps:
            gaps = np.diff(self._times)
            pace = float(gaps[gaps <= 5 * np.median(gaps)].mean())  # The long gaps are surveys.
            # Where the probe misjudged a step, it misjudged the other work too.
            error = float(np.clip(pace / self._step, 0.6, 1.5))
            self._afterwards *= error
            ahead = sum(share >= _REVISE_AT for share in self._surveys)
            timed = any(0 < share < _REVISE_AT for share in self._surveys)
            survey = _LATER_SURVEYS * gaps.max() if timed else error * self._survey
            fitting = step + (1 - _MARGIN) * (self._end - self._afterwards - now - ahead * survey) / pace
            self.revised_steps, trainer.should_stop = int(max(fitting, step / DECAY_FROM)), True
        elif now > self._end - self._afterwards and step > _EARLIEST_CUT * trainer.max_steps:
            trainer.should_stop = True
