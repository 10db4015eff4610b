"""Turns minutes into counts, and counts into minutes, from this machine's measured speeds."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perception.pipeline import pixel_counts
from perception.pipeline.config import Counts
from perception.pipeline.costs import estimate_costs
from perception.pipeline.folder import RunFolder
from perception.pipeline.pacer import SAFETY_MARGIN, Pacer
from perception.pipeline.presets import PRESETS
from perception.pipeline.speed_probe import Speeds
from perception.pipeline.stage_configs import fit_config, policy_config
from perception.robot.model.workcell import Workcell

_RENDER_FRACTION = 0.12  # Of the time that rendering and training have between them.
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
_PIXEL_FRACTIONS = _Fractions(
    pixel_counts.PSEUDO_LABELLING_FRACTION, pixel_counts.POLICY_TRAINING_FRACTION, pixel_counts.POLICY_SCORING_FRACTION
)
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
        # At its full counts, which a plan then cuts down.
        policy = policy_config(RunFolder(run.root, replace(run.config, counts=Counts())))
        self._costs = estimate_costs(run, policy, speeds, workcell)
        self._max_policy_iterations = policy.iterations
        if run.config.reads_pixels:
            self._fractions = _PIXEL_FRACTIONS
            self._min_policy_iterations = math.ceil(pixel_counts.MIN_POLICY_FRACTION * policy.iterations)
            self._min_photos = pixel_counts.MIN_PHOTOS
            min_useful_images = pixel_counts.MIN_USEFUL_IMAGES
        else:
            self._fractions = _GRASP_FRACTIONS if policy.task.touches_part else _REACH_FRACTIONS
            self._min_policy_iterations = _MIN_POLICY_ITERATIONS
            self._min_photos = _MIN_PHOTOS
            min_useful_images = _MIN_USEFUL_IMAGES

        fit = fit_config(run)
        self.min_useful_steps = 0 if fit.model.start_from else math.ceil(min_useful_images / fit.data.batch_size)
        photo_config = fit.data.photos
        self._max_photos = min(photos, photo_config.max_photos)
        self._rounds = [] if run.config.source_only else photo_config.pseudo_label_rounds

    def plan(self, seconds: float) -> Counts:
        """Counts that fill `seconds`. Those that the config gives are kept."""
        counts = self._plan(seconds, self._fractions)
        if self._run.config.counts.steps or self.is_enough(counts):
            return counts
        return self._plan(seconds, self._fractions._replace(policy_scoring=_LEAN_SCORING))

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
        rounds_seconds = len(self._rounds) * counts.photos * self._costs.round_per_photo
        encoder_seconds = counts.frames * self._costs.frame + counts.steps * self._speeds.step + rounds_seconds
        return encoder_seconds + self.after_training(counts)

    def pacer(self, counts: Counts, deadline: float) -> Pacer:
        round_seconds = (counts.photos or 0) * self._costs.round_per_photo
        return Pacer(deadline, self._speeds.step, round_seconds, self._rounds, 1.1 * self.after_training(counts))

    def after_training(self, counts: Counts) -> float:
        """The seconds of every stage after the encoder's training."""
        assert counts.photos and counts.policy_iterations and counts.episodes
        costs = self._costs
        seconds = costs.after_encoder + counts.photos * costs.scoring_per_photo
        if self._run.config.has_policy:
            seconds += costs.policy_overhead + counts.policy_iterations * costs.policy_iteration
            seconds += counts.episodes * costs.episode
            seconds += (sweep_episodes(counts.episodes) + _OVERHEAD_IN_ENVS) * costs.sweep_per_env
        return seconds

    def _plan(self, seconds: float, fractions: _Fractions) -> Counts:
        given = self._run.config.counts
        seconds_per_photo = len(self._rounds) * self._costs.round_per_photo
        photos = given.photos or _affordable(
            fractions.pseudo_labelling * seconds, seconds_per_photo, self._min_photos, self._max_photos
        )
        iterations = given.policy_iterations or _affordable(
            fractions.policy_training * seconds,
            self._costs.policy_iteration,
            self._min_policy_iterations,
            self._max_policy_iterations,
        )
        episodes = given.episodes or _affordable(
            fractions.policy_scoring * seconds, self._costs.episode, _MIN_EPISODES, _MAX_EPISODES
        )
        counts = Counts(photos=photos, policy_iterations=iterations, episodes=episodes)

        seconds_left = seconds * (1 - SAFETY_MARGIN) - self.after_training(counts) - photos * seconds_per_photo
        max_frames = PRESETS[self._run.config.preset].max_frames
        frames = given.frames or int(np.clip(round(self._affordable_frames(seconds_left), -2), _MIN_FRAMES, max_frames))
        affordable_steps = int((seconds_left - frames * self._costs.frame) / self._speeds.step)
        steps = given.steps or max(_MIN_STEPS, affordable_steps)
        return replace(counts, frames=frames, steps=steps)

    def _affordable_frames(self, seconds: float) -> float:
        """`seconds` is what rendering and the encoder's training have between them."""
        if not self._run.config.reads_pixels:
            return _RENDER_FRACTION * seconds / self._costs.frame
        steps = self._run.config.counts.steps or seconds / self._speeds.step
        return min(pixel_counts.RENDER_FRACTION * seconds / self._costs.frame, pixel_counts.MAX_FRAMES_PER_STEP * steps)
