"""Stops a training whose loss diverges, and puts the last good weights back in the teacher."""

import copy
import math

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from perception.errors import UserError
from perception.training.host_reads import is_read_due
from perception.training.module import EncoderModule, as_encoder_module

_SMOOTHING = 0.05  # The weight of the latest loss in its moving average.
_HEALTHY_FACTOR = 1.2  # Times the lowest smoothed loss so far.
_DIVERGED_FACTOR = 2.5  # Likewise.
_STEPS_BETWEEN_SNAPSHOTS = 20


class Diverged(UserError):
    """The loss diverged. `fit` turns it into part of its result, and the command line into exit status 2."""


class DivergenceGuard(Callback):
    """Takes a snapshot of the teacher while the loss is healthy. If it diverges, restores that and raises Diverged."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._smoothed_loss: float | None = None
        self._lowest_loss = math.inf
        self._unread_losses: list[Tensor] = []
        self._take_snapshot(trainer, as_encoder_module(pl_module))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        module = as_encoder_module(pl_module)
        # The methods' own losses rise by design as they warm up, so they only have to be finite.
        self._unread_losses.append(torch.where(loss.isfinite(), module.task_loss, math.nan))
        if not is_read_due(trainer, trainer.global_step + 1):
            return
        for task_loss in torch.stack(self._unread_losses).tolist():
            earlier = task_loss if self._smoothed_loss is None else self._smoothed_loss
            self._smoothed_loss = earlier + _SMOOTHING * (task_loss - earlier)
        self._unread_losses.clear()
        assert self._smoothed_loss is not None
        is_healthy = self._smoothed_loss <= _DIVERGED_FACTOR * self._lowest_loss  # NaN is not.
        self._stop_if(not is_healthy, trainer, module)

        is_snapshot_due = trainer.global_step - self._snapshot_step >= _STEPS_BETWEEN_SNAPSHOTS
        if is_snapshot_due and self._smoothed_loss < _HEALTHY_FACTOR * self._lowest_loss:
            self._take_snapshot(trainer, module)
            self._lowest_loss = min(self._lowest_loss, self._smoothed_loss)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Checks the weights themselves, since no later loss would show what the very last update did."""
        module = as_encoder_module(pl_module)
        is_finite = all(weight.isfinite().all() for weight in module.encoder.parameters())
        self._stop_if(not is_finite, trainer, module)

    def _take_snapshot(self, trainer: Trainer, module: EncoderModule) -> None:
        self._snapshot = copy.deepcopy(module.teacher.state_dict())
        self._snapshot_step = trainer.global_step

    def _stop_if(self, has_diverged: bool, trainer: Trainer, module: EncoderModule) -> None:
        """Stops every process if any of them has diverged."""
        if trainer.strategy.reduce_boolean_decision(has_diverged, all=False):
            module.teacher.load_state_dict(self._snapshot)
            raise Diverged(
                f"The loss diverged at step {trainer.global_step}, so training stopped. best.ckpt in "
                f"{trainer.default_root_dir} has good weights from step {self._snapshot_step} or before. To train on, "
                "lower model.learning_rate or the methods' weights."
            )
