"""Turns minutes into counts, and counts into minutes, from this machine's measured speeds."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perception.machine import cores
from perception.pipeline.config import Counts
from perception.pipeline.folder import RunFolder
from perception.pipeline.pacer import SAFETY_MARGIN, Pacer
from perception.pipeline.speed_probe import Speeds
from perception.pipeline.stage_configs import fit_config, policy_config
from perception.pipeline.unlabelled_evaluation import GAP_IMAGES
from perception.render.warp_renderer import cuda_devices
from perception.robot.model.workcell import Workcell

# The costs of what the probe does not time, in units of `Speeds.image`.
_TORCH_POSE_COST = 26
_ONNX_POSE_COST = 17
_PPO_ITERATION_COST = 30
_EXPORT_COST = 1400
_GAP_IMAGE_COST = 5

_ROUND_WITH_SCORING = 1.4  # A pseudo-labelling round with its label-free score, against the round alone.
_WORKCELL_PIXEL = 1.1  # Against a pixel of a training crop: it also goes through the simulated camera's sensor.
_WORKER_EFFICIENCY = 0.85
_RENDER_FRACTION = 0.12  # Of the time that rendering and training have between them.
_SWEEP_POINTS = 110
_OVERHEAD_IN_ENVS = 20  # A step of a few environments costs as much as if there were this many more.

_MIN_USEFUL_IMAGES = 12_000  # Training images, below which an encoder misses its part in many photos.
_MIN_FRAMES = 200
_MIN_STEPS = 100
_MIN_PHOTOS = 8
_MIN_POLICY_ITERATIONS = 20
_MIN_EPISODES = 4
_MAX_EPISODES = 100


class _Fractions(NamedTuple):
    """The most of a run's time that each of these may take."""

    pseudo_labelling: float
    policy_training: float
    policy_scoring: float


_REACH_FRACTIONS = _Fractions(0.08, 0.15, 0.27)
_GRASP_FRACTIONS = _Fractions(0.08, 0.25, 0.12)
_LEAN_SCORING = 0.06  # The fraction for scoring, where the encoder would otherwise get too few steps.


def sweep_episodes(episodes: int) -> int:
    """The episodes at each point of the dynamics sweep, in a run that scores its policy on `episodes`."""
    return int(np.clip(episodes, 8, 20))


def _affordable(seconds: float, seconds_each: float, minimum: int, maximum: int) -> int:
    if not seconds_each:
        return maximum
    return int(np.clip(seconds / seconds_each, min(minimum, maximum), maximum))


class Budget:
    """The seconds that each stage of a run is expected to take. `photos` is how many the run's folder has."""

    def __init__(self, run: RunFolder, speeds: Speeds, workcell: Workcell, photos: int) -> None:
        self._run = run
        self._speeds = speeds
        self._policy = policy_config(run)
        fit = fit_config(run)
        self.min_useful_steps = 0 if fit.model.start_from else math.ceil(_MIN_USEFUL_IMAGES / fit.data.batch_size)
        photo_config = fit.data.photos
        self._max_photos = min(photos, photo_config.max_photos)
        self._rounds = [] if run.config.source_only else photo_config.pseudo_label_rounds

        workers = cuda_devices() or max(1.0, cores() * _WORKER_EFFICIENCY)
        self._frame_seconds = speeds.pixel * run.config.render.scene.view.size**2 / workers
        self._pose_seconds = _ONNX_POSE_COST * speeds.image
        self._round_seconds_per_photo = _ROUND_WITH_SCORING * _TORCH_POSE_COST * speeds.image
        camera_pixels = workcell.camera.width * workcell.camera.height
        self._observation_seconds = speeds.pixel * _WORKCELL_PIXEL * camera_pixels + self._pose_seconds
        task = self._policy.task
        self._episode_seconds = math.ceil(task.steps / task.steps_per_frame) * self._observation_seconds
        self._iteration_seconds = _PPO_ITERATION_COST * speeds.image
        if task.grasps or self._policy.workcell.robot:
            ppo = self._policy.ppo
            self._iteration_seconds += ppo.num_envs * ppo.num_steps_per_env * speeds.env_step

    def plan(self, seconds: float) -> Counts:
        """Counts that fill `seconds`. Those that the config gives are kept."""
        fractions = _GRASP_FRACTIONS if self._policy.task.grasps else _REACH_FRACTIONS
        counts = self._plan(seconds, fractions)
        if self._run.config.counts.steps or self.is_enough(counts):
            return counts
        return self._plan(seconds, fractions._replace(policy_scoring=_LEAN_SCORING))

    def is_enough(self, counts: Counts) -> bool:
        """Whether the encoder gets the steps that a useful model needs."""
        return (counts.steps or 0) >= self.min_useful_steps

    def seconds_for_enough(self) -> float:
        """About the least time whose plan gives the encoder enough steps. The config must leave the steps open."""
        seconds = 60.0
        while not self.is_enough(self.plan(seconds)):
            seconds *= 1.05
        return seconds

    def total(self, counts: Counts) -> float:
        """The seconds of every stage from rendering on."""
        assert counts.frames and counts.steps and counts.photos
        rounds_seconds = len(self._rounds) * counts.photos * self._round_seconds_per_photo
        encoder_seconds = counts.frames * self._frame_seconds + counts.steps * self._speeds.step + rounds_seconds
        return encoder_seconds + self.after_training(counts)

    def pacer(self, counts: Counts, deadline: float) -> Pacer:
        round_seconds = (counts.photos or 0) * self._round_seconds_per_photo
        return Pacer(deadline, self._speeds.step, round_seconds, self._rounds, 1.1 * self.after_training(counts))

    def after_training(self, counts: Counts) -> float:
        """The seconds of every stage after the encoder's training."""
        assert counts.photos and counts.policy_iterations and counts.episodes
        export_seconds = _EXPORT_COST * self._speeds.image
        poses_per_photo = 2.2 if self._run.simulated else 1.2  # A simulated run also scores a labelled scene.
        seconds = export_seconds + counts.photos * poses_per_photo * self._pose_seconds
        seconds += (GAP_IMAGES + counts.photos) * _GAP_IMAGE_COST * self._speeds.image
        if self._run.config.has_policy:
            seconds += self._policy_training_seconds(counts.policy_iterations) + export_seconds
            seconds += counts.episodes * self._episode_seconds
            sweep_envs = sweep_episodes(counts.episodes) + _OVERHEAD_IN_ENVS
            seconds += _SWEEP_POINTS * self._policy.task.steps * sweep_envs * self._speeds.env_step
        return seconds

    def _plan(self, seconds: float, fractions: _Fractions) -> Counts:
        given = self._run.config.counts
        seconds_per_photo = len(self._rounds) * self._round_seconds_per_photo
        photos = given.photos or _affordable(
            fractions.pseudo_labelling * seconds, seconds_per_photo, _MIN_PHOTOS, self._max_photos
        )
        iterations = given.policy_iterations or _affordable(
            fractions.policy_training * seconds,
            self._iteration_seconds,
            _MIN_POLICY_ITERATIONS,
            self._policy.iterations,
        )
        episodes = given.episodes or _affordable(
            fractions.policy_scoring * seconds, self._episode_seconds, _MIN_EPISODES, _MAX_EPISODES
        )
        counts = Counts(photos=photos, policy_iterations=iterations, episodes=episodes)

        seconds_left = seconds * (1 - SAFETY_MARGIN) - self.after_training(counts) - photos * seconds_per_photo
        affordable_frames = int(round(_RENDER_FRACTION * seconds_left / self._frame_seconds, -2))
        frames = given.frames or max(_MIN_FRAMES, affordable_frames)
        affordable_steps = int((seconds_left - frames * self._frame_seconds) / self._speeds.step)
        steps = given.steps or max(_MIN_STEPS, affordable_steps)
        return replace(counts, frames=frames, steps=steps)

    def _policy_training_seconds(self, ppo_iterations: int) -> float:
        distil = self._policy.distil
        iterations = ppo_iterations
        if distil.teacher != "none":
            iterations += distil.iterations
        if distil.teacher == "privileged":
            iterations += distil.iterations + distil.teacher_iterations
        seconds = iterations * self._iteration_seconds
        seconds += self._policy.perception_noise_frames * self._observation_seconds
        in_loop = self._policy.in_loop
        if in_loop.encoder != "none":
            seconds += in_loop.iterations * in_loop.episodes * self._episode_seconds
        return seconds
