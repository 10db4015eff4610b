"""Stops a training whose loss diverges, and puts the last good weights back in the teacher."""

import copy
import math
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor

from perception.errors import UserError

_SMOOTHING = 0.05
_HEALTHY, _DIVERGED = 1.2, 2.5  # Multiples of the lowest smoothed loss so far.
_STEPS_BETWEEN_COPIES = 20


class Diverged(UserError):
    pass


class DivergenceGuard(Callback):
    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._smoothed: float | None = None
        self._lowest = math.inf
        self._keep(trainer, module)

    def _keep(self, trainer: Trainer, module: Any) -> None:
        self._good, self._good_step = copy.deepcopy(module.teacher.state_dict()), trainer.global_step

    def _stop_if(self, diverged: bool, trainer: Trainer, module: Any) -> None:
        if trainer.strategy.reduce_boolean_decision(diverged, all=False):
            module.teacher.load_state_dict(self._good)
            raise Diverged(
                f"The loss diverged at step {trainer.global_step}, so training stopped. best.ckpt in "
                f"{trainer.default_root_dir} has good weights from step {self._good_step} or before. To train on, "
                "lower model.learning_rate or the methods' weights."
            )

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None:
        # The methods' own losses rise by design as they warm up, so only the task's is followed.
        task = module.task_loss
        self._smoothed = task if self._smoothed is None else self._smoothed + _SMOOTHING * (task - self._smoothed)
        self._stop_if(not loss.isfinite() or self._smoothed > _DIVERGED * self._lowest, trainer, module)
        if trainer.global_step - self._good_step >= _STEPS_BETWEEN_COPIES and self._smoothed < _HEALTHY * self._lowest:
            self._keep(trainer, module)
            self._lowest = min(self._lowest, self._smoothed)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        """No later loss would show what the very last update did."""
        self._stop_if(not all(weight.isfinite().all() for weight in module.encoder.parameters()), trainer, module)
