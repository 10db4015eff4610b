"""The configs of a run's training stages: the user's overrides, the defaults, and the keys that the run sets."""

import math
from pathlib import Path
from typing import Any

from perception.formats.configs import merged, to_dict
from perception.pipeline.config import Overrides, RunConfig
from perception.pipeline.folder import RunFolder
from perception.policy.config import PolicyConfig, make_policy_config
from perception.training.config import FitConfig, make_fit_config

_SOURCE = "the config"

_KEYS_THAT_THE_RUN_SETS = (
    "fit.seed_everything",
    "fit.trainer.max_steps",
    "fit.trainer.default_root_dir",
    "fit.data.seed",
    "fit.data.synthetic",
    "fit.data.real",
    "fit.data.camera",
    "fit.data.photos.max_photos",
    "policy.seed",
    "policy.encoder",
    "policy.dataset",
    "policy.camera",
    "policy.out",
    "policy.task.name",
    "policy.observation",
)


def fit_config(run: RunFolder, dataset: Path | None = None, out: Path | None = None) -> FitConfig:
    """Training reads `dataset` and writes to `out`. By default both are in the run's folder."""
    counts = run.config.counts
    trainer: Overrides = {"default_root_dir": str(out or run / "encoder")}
    if counts.steps:
        trainer["max_steps"] = counts.steps
    data: Overrides = {
        "synthetic": str(dataset or run.dataset),
        "real": None if run.config.source_only else str(run.photos),
        "camera": str(run.camera),
    }
    if counts.photos:
        data["photos"] = {"max_photos": counts.photos}
    values = merged({"seed_everything": run.seed, "data": {"seed": run.seed}}, run.config.fit)
    # A section that the user gave as something other than a mapping must stay, so that it is reported.
    for section, run_values in (("trainer", trainer), ("data", data)):
        if isinstance(values.get(section, {}), dict):
            values = merged(values, {section: run_values})
    return make_fit_config(values, _SOURCE, "fit.")


def policy_config(run: RunFolder) -> PolicyConfig:
    values = {
        "seed": run.seed,
        **run.config.policy,
        "encoder": run.encoder_checkpoint if run.config.reads_pixels else run.encoder_onnx,
        "dataset": run.dataset,
        "camera": run.sized_camera,
        "out": run / "policy",
        "observation": run.config.observation,
    }
    if run.config.has_policy:
        values = merged(values, {"task": {"name": run.config.task}})
    iterations = run.config.counts.policy_iterations
    if iterations and run.config.reads_pixels:
        full = make_policy_config(values, _SOURCE, "policy.")
        values = merged(_shortened_stages(full, min(1.0, iterations / full.iterations)), values)
    if iterations:
        values["iterations"] = iterations
    return make_policy_config(values, _SOURCE, "policy.")


def _shortened_stages(full: PolicyConfig, fraction: float) -> Overrides:
    """A fraction of the counts of a pixel policy's stages other than PPO, which take most of its time."""
    counts = {
        "distil": ("iterations", "teacher_iterations"),
        "pixels": ("noise_episodes", "imitation_iterations", "ppo_iterations"),
    }
    values = to_dict(full)
    return {
        section: {key: math.ceil(fraction * values[section][key]) for key in keys} for section, keys in counts.items()
    }


def resolved_settings(run: RunFolder) -> Overrides:
    """The run's config with every key of `fit` and `policy`. Raises a UserError if one of those is wrong."""
    return to_dict(run.config) | {"fit": fit_config(run).to_dict(), "policy": to_dict(policy_config(run))}


def printable_settings(config: RunConfig) -> Overrides:
    """Every key that a user can set, in a form that `run -c` takes again."""
    settings = resolved_settings(RunFolder(Path(), config))
    for dotted_key in _KEYS_THAT_THE_RUN_SETS:
        _remove(settings, dotted_key)
    return merged(settings, {"fit": _without_lists(config.fit), "policy": config.policy})


def _remove(values: dict[str, Any], dotted_key: str) -> None:
    *sections, key = dotted_key.split(".")
    for section in sections:
        values = values[section]
    values.pop(key, None)


def _without_lists(overrides: Overrides) -> Overrides:
    """The resolved settings already hold each list in full, with what `methods+` appended and each default."""
    return {
        key: _without_lists(value) if isinstance(value, dict) else value
        for key, value in overrides.items()
        if not isinstance(value, list) and not key.endswith("+")
    }
