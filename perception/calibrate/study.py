"""The Optuna study of a calibration. It is kept in a journal file, so that a stopped search resumes."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from perception.calibrate.space import PARAMETERS, Settings, default_settings, to_parameters, to_settings
from perception.console import Progress
from perception.errors import require
from perception.formats.configs import merged
from perception.formats.files import visible_entries, write_bytes
from perception.formats.migrations import without_later_defaults
from perception.scene.config import SceneConfig

_JOURNAL_NAME = "trials.log"
_SAMPLER_STREAM = 9
_STUDY_BACKEND = re.compile(r'"study_name": ?"\w+-(\w+)"')


def study_name(initial: Settings, *inputs: int | str) -> str:
    """A checksum of the settings that a search starts from, and of its other inputs.

    It depends on the spelling and the order of the keys. If either changed, no stored search would resume.
    """
    settings = without_later_defaults(initial, default_settings(SceneConfig()))
    return hashlib.sha256(json.dumps([settings, *inputs]).encode()).hexdigest()[:16]


def started_backend(folder: Path) -> str | None:
    """The name of the back end that drew the trials in a folder, or None if it has none."""
    journal = folder / _JOURNAL_NAME
    if not journal.is_file():
        return None
    backend = _STUDY_BACKEND.search(journal.read_text())
    return backend[1] if backend else "warp"


def open_study(folder: Path, name: str, backend: str = "warp") -> optuna.Study:
    """Creates or resumes the study. A folder that holds another study, or other files, is refused."""
    if backend != "warp":  # Warp's studies keep the names of the first release.
        name += f"-{backend}"
    journal = folder / _JOURNAL_NAME
    require(
        journal.is_file() or not visible_entries(folder),
        f"{folder} holds other files. Give an empty or new folder with --out.",
    )
    if journal.is_file():
        _drop_unfinished_line(journal)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = JournalStorage(JournalFileBackend(str(journal)))
    require(
        set(optuna.get_all_study_names(storage)) <= {name},
        f"{folder} was calibrated with other photos, another part or other settings. Choose another --out.",
    )
    return optuna.create_study(storage=storage, study_name=name, load_if_exists=True)


def _drop_unfinished_line(journal: Path) -> None:
    """A kill or a full disk can leave half a line, which would spoil the line that is appended next."""
    content = journal.read_bytes()
    end_of_last_line = content.rfind(b"\n") + 1
    write_bytes(journal, content[:end_of_last_line])


def run_trials(
    study: optuna.Study, objective: Callable[[Settings], float], initial: Settings, trials: int, seed: int
) -> int:
    """Minimizes `objective` until the study has `trials` complete trials, and returns how many it has.

    The first trial is the point of the search space that is nearest to `initial`.
    """
    completed = len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]))
    if completed == 0:
        study.enqueue_trial(to_parameters(initial))
    total = max(trials, completed)
    with Progress("Calibrating", total, completed) as progress:
        for number in range(completed, trials):
            # Each trial seeds its own sampler, so that a resumed search goes on as an unbroken one would.
            rng = np.random.default_rng([seed, _SAMPLER_STREAM, number])
            study.sampler = optuna.samplers.TPESampler(seed=int(rng.integers(2**31)))
            trial = study.ask()
            parameters = {name: trial.suggest_float(name, low, high) for name, (low, high) in PARAMETERS.items()}
            study.tell(trial, objective(merged(initial, to_settings(parameters))))
            progress.update(number + 1)
    return total
