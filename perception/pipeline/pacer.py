"""Keeps the encoder's training to its time, on a machine whose speed wanders by more than a short probe shows."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning import Callback, Trainer

from perception.training.optimizer import DECAY_FROM

SAFETY_MARGIN = 0.03
"""The fraction of the time that no plan uses."""
_REVISE_AT = 0.2  # Fraction of the steps.
_EARLIEST_CUT = 0.85  # Likewise. Before the learning rate has mostly fallen, stopping would waste the whole training.
_LATER_ROUNDS = 1.3  # Their time against the first pseudo-labelling round's: they detect more, and refine each pose.


class Pacer(Callback):
    """Stops training once, a fifth of the way in, with the number of steps that the pace so far allows.

    The learning rate is still on its plateau then, so resuming with `revised_steps` loses nothing.

    Args:
        deadline: The `time.monotonic()` at which the whole run should end.
        step_seconds: The expected time of a training step.
        round_seconds: The expected time of a pseudo-labelling round.
        rounds: When those rounds are, as fractions of the steps.
        later_stages_seconds: The expected time of all that follows training.
    """

    def __init__(
        self,
        deadline: float,
        step_seconds: float,
        round_seconds: float,
        rounds: Sequence[float],
        later_stages_seconds: float,
    ) -> None:
        self._deadline = deadline
        self._step_seconds = step_seconds
        self._round_seconds = round_seconds
        self._rounds = rounds
        self._later_stages_seconds = later_stages_seconds
        self._times: list[float] = []
        self.revised_steps: int | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        now = time.monotonic()
        step = trainer.global_step
        if self.revised_steps is None:
            self._times.append(now)
            if len(self._times) > 1 and step >= _REVISE_AT * trainer.max_steps:
                self._revise(step, now)
                trainer.should_stop = True
                return
        is_late = now > self._deadline - self._later_stages_seconds
        if is_late and step > _EARLIEST_CUT * trainer.max_steps:
            trainer.should_stop = True

    def _revise(self, step: int, now: float) -> None:
        intervals = np.diff(self._times)
        is_plain_step = intervals <= 5 * np.median(intervals)  # The long intervals hold a pseudo-labelling round.
        pace = float(intervals[is_plain_step].mean())
        # Where the probe misjudged a step, it misjudged the other work too.
        correction = float(np.clip(pace / self._step_seconds, 0.6, 1.5))
        self._later_stages_seconds *= correction

        rounds_ahead = sum(fraction >= _REVISE_AT for fraction in self._rounds)
        has_timed_a_round = any(0 < fraction < _REVISE_AT for fraction in self._rounds)
        round_seconds = _LATER_ROUNDS * intervals.max() if has_timed_a_round else correction * self._round_seconds
        seconds_left = self._deadline - self._later_stages_seconds - now - rounds_ahead * round_seconds
        affordable_steps = step + (1 - SAFETY_MARGIN) * seconds_left / pace
        self.revised_steps = int(max(affordable_steps, step / DECAY_FROM))
