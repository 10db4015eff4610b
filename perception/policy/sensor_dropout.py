"""Dropout of whole sensors in training, so that a policy does not depend on any one of them."""

import numpy as np
import torch
from torch import Tensor

from perception.robot.envs.episodes import EpisodeLoop

_DROPPABLE_READINGS = ("loads", "ranges", "part_depth")
_FROM_THE_START_PROB = 0.5  # Otherwise the sensor fails at a random step.
_NEVER = np.iinfo(int).max


class SensorDropout:
    """In each episode, each sensor fails with the probability `prob`, for the rest of it. One camera always lasts."""

    def __init__(self, episodes: EpisodeLoop, prob: float, num_cameras: int, rng: np.random.Generator) -> None:
        self._episodes = episodes
        self._prob = prob
        self._num_cameras = num_cameras
        self._rng = rng
        self._failure_steps = np.full((episodes.environment.num_envs, num_cameras + len(_DROPPABLE_READINGS)), _NEVER)
        self.reset(np.ones(episodes.environment.num_envs, bool))

    def reset(self, is_new: np.ndarray) -> None:
        """Draws the failures of the episodes that have just begun, which `is_new` (N,) marks."""
        count = int(is_new.sum())
        shape = (count, self._failure_steps.shape[1])
        fails = self._rng.random(shape) < self._prob
        has_no_camera = np.flatnonzero(fails[:, : self._num_cameras].all(axis=1))
        fails[has_no_camera, self._rng.integers(self._num_cameras, size=len(has_no_camera))] = False
        steps = self._rng.integers(self._episodes.environment.task.steps, size=shape)
        steps[self._rng.random(shape) < _FROM_THE_START_PROB] = 0
        self._failure_steps[is_new] = np.where(fails, steps, _NEVER)

    def __call__(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A failed sensor reads NaN, and a failed camera shows nothing, as with a black frame."""
        has_failed = torch.from_numpy(self._episodes.steps[:, None] >= self._failure_steps)
        is_black = has_failed[:, : self._num_cameras]
        changed = {name: inputs[name] * ~is_black[..., None] for name in ("presence", "features") if is_black.any()}
        for name, is_lost in zip(_DROPPABLE_READINGS, has_failed[:, self._num_cameras :].T, strict=True):
            if name in inputs:
                changed[name] = inputs[name].masked_fill(is_lost[:, None], torch.nan)
        return inputs | changed


def make_dropout(
    episodes: EpisodeLoop, prob: float, num_cameras: int, rng: np.random.Generator
) -> SensorDropout | None:
    """None if there is nothing to drop."""
    sensors = episodes.environment.workcell.config.sensors
    has_spare_sensor = num_cameras > 1 or sensors.loads or sensors.scanner or sensors.depth
    return SensorDropout(episodes, prob, num_cameras, rng) if prob and has_spare_sensor else None
