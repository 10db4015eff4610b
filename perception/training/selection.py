"""Model selection without labels: picks best.ckpt by the label-free score on held-out photos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from lightning import Callback, LightningModule, Trainer

from perception.console import say
from perception.encoder.loading import Encoder
from perception.formats.checkpoints import (
    FORMAT_VERSION,
    checkpoint_header,
    copy_checkpoint,
    is_intact,
    read_checkpoint,
    write_checkpoint,
)
from perception.formats.files import expecting, read_json, set_aside, write_json
from perception.training.divergence import Diverged
from perception.training.module import EncoderModule, as_encoder_module

BEST = "best.ckpt"
CHOICE = "choice.json"
_CANDIDATES_FOLDER = "candidates"
_SIGNIFICANT_STANDARD_ERRORS = 2.0


class Candidate(TypedDict):
    """A row of choice.json: weights that could become best.ckpt."""

    step: int
    source_only: bool
    """Whether they were trained on renders alone."""
    score: float | None
    """The mean label-free score, from 0 to 1, or None if there are no photos to score on."""
    chosen: bool


class _ScoredCheckpoint(NamedTuple):
    path: Path
    step: int
    source_only: bool
    photo_scores: np.ndarray


def is_clearly_worse(scores: np.ndarray, other_scores: np.ndarray) -> bool:
    """A paired test of whether scores on the same photos fall short of the others by more than their noise."""
    if len(scores) < 2 or len(scores) != len(other_scores):
        return False
    shortfall = other_scores - scores
    threshold = _SIGNIFICANT_STANDARD_ERRORS * shortfall.std(ddof=1) / np.sqrt(len(shortfall))
    return bool(shortfall.mean() > threshold)


def choose(scores_by_candidate: Sequence[np.ndarray]) -> int:
    """Returns the index of the latest candidate that is not clearly worse than another.

    A few photos cannot tell close candidates apart, and of those the one that trained longer is usually better.
    """
    return max(
        index
        for index, scores in enumerate(scores_by_candidate)
        if not any(is_clearly_worse(scores, other_scores) for other_scores in scores_by_candidate)
    )


def candidate_path(folder: Path, step: int) -> Path:
    return folder / _CANDIDATES_FOLDER / f"step-{step:09d}.ckpt"


def read_candidates(folder: Path) -> list[Candidate]:
    """Returns the rows of a training's choice.json, or none if it has no such file."""
    path = folder / CHOICE
    if not path.is_file():
        return []
    with expecting(path, "what `fit` wrote"):
        return [
            Candidate(step=row["step"], source_only=row["source_only"], score=row["score"], chosen=row["chosen"])
            for row in read_json(path)["candidates"]
        ]


def restore_best(folder: Path, last: Path) -> None:
    """Replaces a finished training's missing or damaged best.ckpt by the chosen candidate, or failing that `last`."""
    best = folder / BEST
    if _is_usable(best):
        return
    chosen_paths = [candidate_path(folder, row["step"]) for row in read_candidates(folder) if row["chosen"]]
    source = next(filter(_is_usable, chosen_paths), last)
    say(f"{best} is missing or damaged, so {source} takes its place.")
    set_aside(best)
    copy_checkpoint(source, best)


class ChooseBest(Callback):
    """Keeps candidates, and copies the chosen one to best.ckpt.

    The candidates are the teacher at each pseudo-labelling round, and the encoder at the end. If the loss diverges,
    the teacher's last good weights take the encoder's place.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Deletes the candidates from any stretch that is about to be trained again."""
        if not trainer.is_global_zero:
            return
        for path in _candidate_paths(Path(trainer.default_root_dir)):
            step = int(path.stem.removeprefix("step-"))
            if trainer.global_step == 0 or step > trainer.global_step:
                path.unlink()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module = as_encoder_module(pl_module)
        if module.schedule.had_round_at(trainer.global_step):
            _add_candidate(trainer, module, module.teacher)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = as_encoder_module(pl_module)
        _add_candidate(trainer, module, module.encoder, is_last=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Diverged):
            module = as_encoder_module(pl_module)
            _add_candidate(trainer, module, module.teacher, is_last=True)


def _is_usable(checkpoint: Path) -> bool:
    return checkpoint.is_file() and is_intact(checkpoint)


def _candidate_paths(folder: Path) -> list[Path]:
    return sorted((folder / _CANDIDATES_FOLDER).glob("step-*.ckpt"))


def _add_candidate(trainer: Trainer, module: EncoderModule, encoder: Encoder, is_last: bool = False) -> None:
    """Scores and stores an encoder, and chooses again among all the candidates."""
    if not trainer.is_global_zero:
        return
    folder = Path(trainer.default_root_dir)
    step = trainer.global_step
    content = {
        "encoder": module.candidate_blueprint(encoder),
        "state_dict": {f"encoder.{name}": value for name, value in encoder.state_dict().items()},
        "global_step": step,
        "source_only": module.schedule.is_source_only_at(step),
        "photo_scores": module.label_free_scores(encoder),
        "photos": module.data.photos_checksum,
    }
    write_checkpoint(candidate_path(folder, step), checkpoint_header("encoder") | content)

    checkpoints = _read_comparable_checkpoints(folder, module.data.photos_checksum)
    chosen = checkpoints[choose([checkpoint.photo_scores for checkpoint in checkpoints])]
    if is_last:
        stored = read_checkpoint(chosen.path)
        write_checkpoint(chosen.path, stored | {"encoder": module.final_blueprint(stored)})
    copy_checkpoint(chosen.path, folder / BEST)
    rows = [_row(checkpoint, is_chosen=checkpoint is chosen) for checkpoint in checkpoints]
    num_photos = len(module.data.scoring_photos)
    write_json(folder / CHOICE, {"format_version": FORMAT_VERSION, "photos": num_photos, "candidates": rows})
    if num_photos:
        for logger in trainer.loggers:
            logger.log_metrics({"label_free_score": float(checkpoints[-1].photo_scores.mean())}, step)
        message = f"Step {step}: label-free score {rows[-1]['score']:.2f}."
        if chosen.step != step:
            message += f" That is clearly worse than step {chosen.step}, which stays {BEST}."
        say(message)


def _read_comparable_checkpoints(folder: Path, photos_checksum: str) -> list[_ScoredCheckpoint]:
    """Returns the intact candidates that were scored on these photos, in order of their steps."""
    checkpoints = []
    for path in _candidate_paths(folder):
        if not is_intact(path):
            say(f"{path} is damaged, and is no longer a candidate.")
            continue
        stored = read_checkpoint(path)
        if stored["photos"] == photos_checksum:
            scores = np.array(stored["photo_scores"])
            checkpoints.append(_ScoredCheckpoint(path, stored["global_step"], stored["source_only"], scores))
    return checkpoints


def _row(checkpoint: _ScoredCheckpoint, is_chosen: bool) -> Candidate:
    score = float(checkpoint.photo_scores.mean()) if len(checkpoint.photo_scores) else None
    return Candidate(step=checkpoint.step, source_only=checkpoint.source_only, score=score, chosen=is_chosen)
