"""Times `fit`'s steps against those of the network alone."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from perception.data.augment import to_float
from perception.training.cli import run_command

_WARM_UP_STEPS = 6
_TIMED_STEPS = 12


def _finished_time() -> float:
    """The clock, once a GPU has done all that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepRates(Callback):
    """Times `fit`'s steps and the network's alone (forward, loss, backward and update on one batch), in alternation."""

    def __init__(self, turns: int) -> None:
        self._turns = turns
        self.fit: list[float] = []
        self.bare: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        if trainer.global_step % (_WARM_UP_STEPS + _TIMED_STEPS) == _WARM_UP_STEPS:
            self._started = _finished_time()
        elif trainer.global_step % (_WARM_UP_STEPS + _TIMED_STEPS) == 0:
            self.fit.append((_finished_time() - self._started) / _TIMED_STEPS)
            self.bare.append(self._bare_step(trainer.optimizers[0], module, batch))
            trainer.should_stop = len(self.fit) == self._turns

    @staticmethod
    @torch.enable_grad()
    def _bare_step(optimizer: Any, module: Any, batch: Any) -> float:
        time.sleep(0.5)  # Any loader processes fill their queues, and then rest.
        images = to_float(batch["image"])
        started = _finished_time()
        for _ in range(_TIMED_STEPS):
            optimizer.zero_grad()
            features = module(images).decoder[: len(batch["mask"])]
            torch.stack(list(module.supervised_losses(features, batch).values())).sum().backward()
            optimizer.step()
        return (_finished_time() - started) / _TIMED_STEPS


def step_rates(data: Path, real: Path | None, turns: int, out: Path, *more: str) -> tuple[float, float]:
    rates = StepRates(turns)
    inputs = [f"--data.synthetic={data}", f"--data.real={real or 'null'}"]
    run_command(
        ["fit", *inputs, "--data.photos.pseudo_label_rounds=[]", f"--trainer.default_root_dir={out}", *more], [rates]
    )
    return turns / sum(rates.fit), turns / sum(rates.bare)
