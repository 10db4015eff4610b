"""Adaptive domain randomization (Akkaya et al., 2019): some episodes test one bound each, which then moves."""

from collections.abc import Sequence

import numpy as np

from perception.robot.sim.dynamics import PARAMETERS, Dynamics, RandomizationConfig, as_bounds, draw

_TESTING_SHARE = 0.5
_STEPS = 12  # From a range's anchor to its widest bound.


class Randomizer:
    """Draws each episode's dynamics. Only in the adaptive mode do the bounds move."""

    def __init__(self, config: RandomizationConfig, names: Sequence[str]) -> None:
        self._config = config
        self.bounds = start = as_bounds(config.usual)
        """(P, 2)"""
        nominal = np.array([parameter.nominal for parameter in PARAMETERS.values()])
        widest = np.array([parameter.widest for parameter in PARAMETERS.values()])
        self._anchors = nominal.clip(*start.T)[:, None]
        self._widest = np.stack([np.minimum(widest, start)[:, 0], np.maximum(widest, start)[:, 1]], axis=1)
        movable = (self._widest != self._anchors) & np.isin(list(PARAMETERS), names)[:, None]
        self._tested = np.flatnonzero(movable) if config.mode == "adaptive" else np.zeros(0, int)
        self.tally = np.zeros((2, start.size))
        """Successes and episodes at each bound, since it was last judged."""
        self.news = np.zeros_like(self.tally)
        """The same, since `adapt` was last called."""

    def draw(self, count: int, joints: int, rng: np.random.Generator) -> tuple[Dynamics, np.ndarray]:
        """The dynamics, and which bound (count,) each episode tests, or -1."""
        bounds, tests = np.tile(self.bounds, (count, 1, 1)), np.full(count, -1)
        if len(self._tested):
            testing = np.flatnonzero(rng.random(count) < _TESTING_SHARE)
            tests[testing] = rng.choice(self._tested, len(testing))
            bounds[testing, tests[testing] // 2] = self.bounds.ravel()[tests[testing], None]
        return draw(bounds, joints, rng), tests

    def record(self, tests: np.ndarray, succeeded: np.ndarray) -> None:
        np.add.at(self.news[0], tests[tests >= 0], succeeded[tests >= 0])
        np.add.at(self.news[1], tests[tests >= 0], 1)

    def adapt(self) -> None:
        self.tally += self.news
        self.news[:] = 0
        due = self.tally[1] >= self._config.trials
        share = self.tally[0] / self.tally[1].clip(1)
        moves = due * ((share >= self._config.widen_at).astype(int) - (share <= self._config.narrow_at))
        moved = self.bounds + moves.reshape(-1, 2) * (self._widest - self._anchors) / _STEPS
        self.bounds = moved.clip(np.minimum(self._widest, self._anchors), np.maximum(self._widest, self._anchors))
        self.tally[:, due] = 0
