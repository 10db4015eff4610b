"""Trains, validates and tests an encoder from a `FitConfig`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning import Callback, Trainer, seed_everything

from perception.console import quiet, say
from perception.data.datamodule import EncoderData
from perception.data.frame_datamodule import FrameData
from perception.data.frames import holds_whole_frames
from perception.data.phased import PhasedData
from perception.errors import require
from perception.formats import configs
from perception.formats.checkpoints import read_checkpoint, restore_from_spare
from perception.formats.files import locked
from perception.formats.migrations import stored_keys
from perception.formats.settings import require_same_settings
from perception.training.callbacks import SaveLast, StepProgress, last_checkpoint
from perception.training.config import FitConfig, make_methods, make_trainer_arguments, naming_errors
from perception.training.distributed import on_loopback
from perception.training.divergence import Diverged, DivergenceGuard
from perception.training.environment import training_environment
from perception.training.module import EncoderModule
from perception.training.pose_module import PoseModule
from perception.training.selection import BEST, Candidate, ChooseBest, read_candidates, restore_best
from perception.training.visuomotor_module import VisuomotorModule

# The keys of `data` that must stay the same when a training is resumed. Its paths may change.
_FIXED_DATA_KEYS = (
    "batch_size",
    "real_batch_size",
    "seed",
    "curriculum",
    "augment",
    "photos",
    "inputs",
    "depth_noise",
)


@dataclass(frozen=True)
class FitResult:
    """What a training left in `trainer.default_root_dir`."""

    last_checkpoint: Path
    """The latest state, from which training resumes. One that diverged in its first minute has not written it."""
    best_checkpoint: Path
    """The weights to export: those of the chosen candidate."""
    steps: int
    """The step that training has reached. A callback or a divergence may have stopped it before `max_steps`."""
    candidates: list[Candidate]
    """The rows of choice.json, in order of their steps."""
    divergence_message: str | None = None
    """If the loss diverged: where it did, and what to do about it."""

    @property
    def diverged(self) -> bool:
        return self.divergence_message is not None


class _Components(NamedTuple):
    trainer: Trainer
    module: EncoderModule
    data: PhasedData


def fit(config: FitConfig, callbacks: Sequence[Callback] = ()) -> FitResult:
    """Trains an encoder up to `trainer.max_steps`, resuming from the folder's checkpoint if there is one.

    A loss that diverges is reported in the result, and best.ckpt then holds good weights.

    Args:
        config: From `make_fit_config`.
        callbacks: They run after the config's callbacks and this package's.

    Raises:
        UserError: The data is missing, the folder is in use, or its checkpoint was trained with other settings.
    """
    with training_environment():
        config = _seed(config)
        components = _assemble(config, callbacks)
        with _rank_context(components.trainer):
            return _train(config, components)


def score(
    config: FitConfig, stage: Literal["validate", "test"], verbose: bool = True, callbacks: Sequence[Callback] = ()
) -> None:
    """Logs a checkpoint's scores on the held-out renders ("validate"), or on the scene in `data.test` ("test")."""
    with training_environment():
        trainer, module, data = _assemble(_seed(config), callbacks)
        module.checkpoint = read_checkpoint(_checkpoint_path(config, trainer), "encoder")
        run_stage = trainer.validate if stage == "validate" else trainer.test
        with on_loopback(trainer):
            run_stage(module, datamodule=data, verbose=verbose)


def _seed(config: FitConfig) -> FitConfig:
    """Seeds every global generator, and returns the config with the seed that was used."""
    if config.seed is False:
        return config
    wanted_seed = None if config.seed is True else config.seed
    return replace(config, seed=seed_everything(wanted_seed, workers=True))


def _assemble(config: FitConfig, callbacks: Sequence[Callback]) -> _Components:
    with naming_errors("The config"):
        arguments = make_trainer_arguments(config.trainer)
        configured = arguments.pop("callbacks") or []
        if isinstance(configured, Callback):
            configured = [configured]
        built_in = [StepProgress(), DivergenceGuard(), ChooseBest(), SaveLast()]
        trainer = Trainer(callbacks=[*configured, *built_in, *callbacks], **arguments)
        methods = make_methods(config.model)
    if holds_whole_frames(config.data.synthetic):
        frame_data = FrameData(config.data)
        return _Components(trainer, VisuomotorModule(config.model, methods, frame_data), frame_data)
    data = EncoderData(config.data)
    return _Components(trainer, PoseModule(config.model, methods, data), data)


def _rank_context(trainer: Trainer) -> AbstractContextManager[object]:
    """The first process sets up the rendezvous for the others, and only it prints."""
    return on_loopback(trainer) if trainer.is_global_zero else quiet()


def _checkpoint_path(config: FitConfig, trainer: Trainer) -> Path:
    if config.ckpt_path and config.ckpt_path != "last":
        return Path(config.ckpt_path)
    return last_checkpoint(trainer.default_root_dir)


def _train(config: FitConfig, components: _Components) -> FitResult:
    trainer, module, data = components
    folder = Path(trainer.default_root_dir)
    data.check_inputs()
    module.settings = _settings(config, data)
    lock_folder = folder if trainer.is_global_zero else folder / f".rank{trainer.global_rank}"
    with locked(lock_folder):
        if trainer.is_global_zero:
            restore_from_spare(last_checkpoint(folder))
        checkpoint_path = _checkpoint_path(config, trainer)
        is_resumed = bool(config.ckpt_path) or checkpoint_path.exists()
        if is_resumed:
            module.checkpoint = _read_resumable(checkpoint_path, folder, module.settings, bool(config.ckpt_path))
        if trainer.is_global_zero:
            configs.write_yaml(folder / "fit.yaml", stored_keys(replace(config, ckpt_path=None).to_dict()))

        if module.checkpoint is not None:
            step = module.checkpoint["global_step"]
            if step >= trainer.max_steps:
                if trainer.is_global_zero:
                    restore_best(folder, checkpoint_path)
                say(f"{checkpoint_path} is already at step {step}. Raise --trainer.max_steps to train on.")
                return _result(folder, step)
            say(f"Resuming {checkpoint_path} at step {step}.")

        try:
            trainer.fit(module, datamodule=data, ckpt_path=checkpoint_path if is_resumed else None, weights_only=True)
        except Diverged as error:
            return _result(folder, trainer.global_step, str(error))
        return _result(folder, trainer.global_step)


def _result(folder: Path, steps: int, divergence_message: str | None = None) -> FitResult:
    return FitResult(last_checkpoint(folder), folder / BEST, steps, read_candidates(folder), divergence_message)


def _settings(config: FitConfig, data: PhasedData) -> dict[str, Any]:
    """Returns the config values that decide a training's result, as its checkpoints store them."""
    values = stored_keys(config.to_dict())
    return {
        "model": {key: value for key, value in values["model"].items() if key != "bfloat16"},
        "data": {key: values["data"][key] for key in _FIXED_DATA_KEYS},
        "uses_photos": config.data.real is not None,
        "uses_labelled": config.data.labelled is not None,
        "dataset": dict(data.identity),
    }


def _read_resumable(path: Path, folder: Path, settings: dict[str, Any], is_named: bool) -> dict[str, Any]:
    """Reads a checkpoint, and refuses it unless a training in `folder` with these settings can go on from it."""
    checkpoint = read_checkpoint(path, "encoder")
    require(
        "optimizer_states" in checkpoint,
        f"{path} holds weights alone. Resume from last.ckpt, or give it as --model.start_from.",
    )
    last = last_checkpoint(folder)
    require(
        not last.exists() or last.samefile(path),
        f"Going on from {path} would replace {last}. Choose another --trainer.default_root_dir.",
    )
    fixed_settings = checkpoint["settings"]
    if is_named:
        # Naming a checkpoint asks to go on with other data settings. The model and its optimizer are in the file.
        fixed_settings = {key: fixed_settings[key] for key in ("model", "dataset")}
    require_same_settings(
        fixed_settings,
        settings,
        subject=f"{path} was trained",
        fix="Restore them, or start afresh in another --trainer.default_root_dir.",
    )
    return checkpoint
