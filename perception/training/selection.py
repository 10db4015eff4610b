"""Picks the weights to use, by the label-free score on photos that training did not see."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from lightning import Callback, Trainer

from perception.console import say
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder
from perception.formats.checkpoints import (
    FORMAT_VERSION,
    copy_checkpoint,
    is_intact,
    read_checkpoint,
    stamp,
    write_checkpoint,
)
from perception.formats.files import expecting, read_json, set_aside, write_json
from perception.training.divergence import Diverged
from perception.training.label_free_score import photo_scores

BEST, CHOICE = "best.ckpt", "choice.json"
_STANDARD_ERRORS = 2.0


class Candidate(TypedDict):
    """A row of choice.json."""

    step: int
    source_only: bool
    score: float | None
    chosen: bool


def read_candidates(folder: Path) -> list[Candidate]:
    if not (folder / CHOICE).is_file():
        return []
    with expecting(folder / CHOICE, "what `fit` wrote"):
        return read_json(folder / CHOICE)["candidates"]


def clearly_worse(scores: np.ndarray, rival: np.ndarray) -> bool:
    """Whether scores on the same photos fall short by more than their own noise."""
    if len(scores) < 2 or len(scores) != len(rival):
        return False
    shortfall = rival - scores
    return bool(shortfall.mean() > _STANDARD_ERRORS * shortfall.std(ddof=1) / np.sqrt(len(shortfall)))


def choose(scores: Sequence[np.ndarray]) -> int:
    """The latest that is not clearly worse than another. A few photos cannot tell close ones apart; training can."""
    return max(at for at, own in enumerate(scores) if not any(clearly_worse(own, rival) for rival in scores))


def candidate_path(folder: Path, step: int) -> Path:
    return folder / "candidates" / f"step-{step:09d}.ckpt"


def restore_best(folder: Path, last: Path) -> None:
    """Of a finished training whose best.ckpt is missing or damaged. `last` is the checkpoint that it ended with."""
    if (best := folder / BEST).is_file() and is_intact(best):
        return
    with expecting(folder / CHOICE, "what `fit` wrote"):
        rows = read_json(folder / CHOICE)["candidates"] if (folder / CHOICE).is_file() else []
        chosen = [candidate_path(folder, row["step"]) for row in rows if row["chosen"]]
    source = next((it for it in chosen if it.is_file() and is_intact(it)), last)
    say(f"{best} is missing or damaged, so {source} takes its place.")
    set_aside(best)
    copy_checkpoint(source, best)


class ChooseBest(Callback):
    """Keeps the teacher at each survey and the encoder at the end as candidates, and the chosen one as best.ckpt."""

    @staticmethod
    def _candidates(trainer: Trainer) -> list[Path]:
        return sorted(Path(trainer.default_root_dir, "candidates").glob("step-*.ckpt"))

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for path in self._candidates(trainer) if trainer.is_global_zero else ():
            # They come from a stretch that is about to be trained again.
            if int(path.stem.removeprefix("step-")) > trainer.global_step or not trainer.global_step:
                path.unlink()

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.data.surveyed_at == trainer.global_step:
            self._offer(trainer, module, module.teacher)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._offer(trainer, module, module.encoder)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if isinstance(exception, Diverged):
            self._offer(trainer, module, module.teacher)

    def _offer(self, trainer: Trainer, module: Any, encoder: PoseEncoder) -> None:
        if not trainer.is_global_zero:
            return
        folder, step, data = Path(trainer.default_root_dir), trainer.global_step, module.data
        content = {
            "encoder": encoder.blueprint(),
            "state_dict": {f"encoder.{name}": value for name, value in encoder.state_dict().items()},
            "global_step": step,
            "source_only": data.photos_from is None or step <= data.photos_from,
            "photo_scores": photo_scores(torch_pose_estimator(encoder), data.scoring_photos).tolist(),
            "photos": data.photos_checksum,
        }
        write_checkpoint(candidate_path(folder, step), stamp("encoder") | content)
        stored = {}
        for path in self._candidates(trainer):
            if is_intact(path):
                stored[path] = read_checkpoint(path)
            else:
                say(f"{path} is damaged, and is no longer a candidate.")
        rivals = {path: one for path, one in stored.items() if one["photos"] == data.photos_checksum}
        chosen = list(rivals)[choose([np.array(one["photo_scores"]) for one in rivals.values()])]
        copy_checkpoint(chosen, folder / BEST)
        rows = [
            {
                "step": one["global_step"],
                "source_only": one["source_only"],
                "score": float(np.mean(one["photo_scores"])) if one["photo_scores"] else None,
                "chosen": path == chosen,
            }
            for path, one in rivals.items()
        ]
        summary = {"format_version": FORMAT_VERSION, "photos": len(data.scoring_photos), "candidates": rows}
        write_json(folder / CHOICE, summary)
        if data.scoring_photos:
            best_step = rivals[chosen]["global_step"]
            verdict = "" if best_step == step else f" That is clearly worse than step {best_step}, which stays {BEST}."
            say(f"Step {step}: label-free score {rows[-1]['score']:.2f}.{verdict}")
