"""Progress and checkpoints for a training that is counted in steps."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from perception.console import Progress
from perception.formats.checkpoints import resumable
from perception.training.host_reads import is_read_due

SECONDS_BETWEEN_SAVES = 60


def last_checkpoint(folder: str | Path) -> Path:
    return Path(folder) / "last.ckpt"


class StepProgress(Callback):
    """Shows one progress bar over all the steps. Lightning's own would start again at each epoch."""

    def __init__(self) -> None:
        self._progress: Progress | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._progress = Progress("Training the encoder", trainer.max_steps, trainer.global_step).__enter__()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if self._progress is not None and is_read_due(trainer, trainer.global_step):
            self._progress.update(trainer.global_step, f"(loss {float(outputs['loss']):.2f})")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._progress is not None:
            self._progress.__exit__()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


class SaveLast(Callback):
    """Keeps last.ckpt in the trainer's folder, and replaces it every minute and at the end."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not is_read_due(trainer, trainer.global_step):  # The loss has not been checked, so the weights may be bad.
            return
        is_due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        if trainer.strategy.broadcast(is_due):  # Every process must take part, so the first one's clock decides.
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        path = last_checkpoint(trainer.default_root_dir)
        # Lightning writes to the system's temporary folder and then copies, which a kill can cut short.
        destination = resumable(path) if trainer.is_global_zero else nullcontext(path)
        with destination as partial_path:
            trainer.save_checkpoint(partial_path, weights_only=False)
        self._saved_at = time.monotonic()
