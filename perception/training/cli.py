"""`fit`, `validate` and `test`, on LightningCLI."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import cv2
import torch
import yaml
from lightning import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from perception.console import quiet, say
from perception.data.datamodule import EncoderData
from perception.errors import UserError, require
from perception.formats import configs
from perception.formats.checkpoints import read_checkpoint, restore_from_spare
from perception.formats.files import check_version, locked
from perception.formats.migrations import current_keys
from perception.formats.settings import differences
from perception.machine import cores, keep_freed_memory
from perception.training.callbacks import SaveLast, StepProgress, last_checkpoint
from perception.training.distributed import on_loopback
from perception.training.divergence import DivergenceGuard
from perception.training.module import EncoderModule
from perception.training.selection import ChooseBest, restore_best

_TRAINER_DEFAULTS = {
    "max_steps": 6000,
    "default_root_dir": "runs/encoder",
    "devices": 1,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "use_distributed_sampler": False,
}
_DECIDING_DATA_KEYS = (
    "batch_size",
    "real_batch_size",
    "seed",
    "curriculum",
    "augment",
    "photos",
    "inputs",
    "depth_noise",
)
_NOISE = (
    "num_workers",
    "sys.argv",
    "LeafSpec",
    "resuming from a checkpoint that ended",
    "JsonargparseDeprecationWarning",
)


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message.strip()}\nCheck the config and the flags; --help-all lists every key.") from ex


class _Command(LightningCLI):
    model: EncoderModule
    datamodule: EncoderData

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        offered = LightningCLI.subcommands()
        return {name: offered[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--format_version", type=int, default=configs.FORMAT_VERSION, help="Of this config.")

    def _parse_ckpt_path(self) -> None:
        """Checkpoints hold no hyperparameters to parse, and a damaged one is reported where it is read."""

    def before_instantiate_classes(self) -> None:
        check_version(Path("The config"), self._get(self.config, "format_version"), configs.FORMAT_VERSION)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (MisconfigurationException, ValueError) as error:
            raise UserError(f"The config is not valid: {error}") from error

    def _checkpoint(self, given: str | None) -> Path:
        return Path(given) if given and given != "last" else last_checkpoint(self.trainer.default_root_dir)

    def _resolved(self) -> dict[str, Any]:
        return yaml.safe_load(self._parser(self.subcommand).dump(self.config[self.subcommand], skip_none=False))

    def _check_resumable(self, checkpoint: Path, stored: dict[str, Any], named: bool) -> None:
        last = last_checkpoint(self.trainer.default_root_dir)
        require(
            not last.exists() or last.samefile(checkpoint),
            f"Going on from {checkpoint} would replace {last}. Choose another --trainer.default_root_dir.",
        )
        # Naming a checkpoint asks to go on with other data settings. The model and its optimizer are in the file.
        kept = {key: stored[key] for key in ("model", "dataset")} if named else stored
        changes = differences(current_keys(kept), self.model.settings)
        require(
            not changes,
            f"{checkpoint} was trained with other settings: {'; '.join(changes)}. "
            "Restore them, or start afresh in another --trainer.default_root_dir.",
        )

    def fit(self, model: EncoderModule, datamodule: EncoderData, ckpt_path: str | None) -> None:
        with on_loopback(self.trainer) if self.trainer.is_global_zero else quiet():
            self._fit(model, datamodule, ckpt_path)

    def _fit(self, model: EncoderModule, datamodule: EncoderData, ckpt_path: str | None) -> None:
        trainer, folder = self.trainer, Path(self.trainer.default_root_dir)
        require(trainer.max_steps > 0, "trainer.max_steps must be above 0: training is counted in steps, not epochs.")
        datamodule.check_inputs()
        resolved = self._resolved()
        model.settings = {
            "model": {key: value for key, value in resolved["model"].items() if key != "bfloat16"},
            "data": {key: resolved["data"][key] for key in _DECIDING_DATA_KEYS},
            "uses_photos": datamodule.real is not None,
            "uses_labelled": datamodule.labelled is not None,
            "dataset": datamodule.dataset.manifest.inputs,
        }
        with locked(folder / f".rank{trainer.global_rank}" if trainer.global_rank else folder):
            checkpoint = self._checkpoint(ckpt_path)
            if trainer.is_global_zero:
                restore_from_spare(last_checkpoint(folder))
            if ckpt_path or checkpoint.exists():
                model.stored = read_checkpoint(checkpoint, "encoder")
                require(
                    "optimizer_states" in model.stored,
                    f"{checkpoint} holds weights alone. Resume from last.ckpt, or give it as --model.start_from.",
                )
                self._check_resumable(checkpoint, model.stored["settings"], named=bool(ckpt_path))
                step = model.stored["global_step"]
                if step >= trainer.max_steps:
                    if trainer.is_global_zero:
                        restore_best(folder, checkpoint)
                    say(f"{checkpoint} is already at step {step}. Raise --trainer.max_steps to train on.")
                    return
                say(f"Resuming {checkpoint} at step {step}.")
            if trainer.is_global_zero:
                configs.write_yaml(folder / "fit.yaml", resolved | {"ckpt_path": None})
            trainer.fit(model, datamodule=datamodule, ckpt_path=checkpoint if model.stored else None, weights_only=True)

    def _score(self, run: Any, ckpt_path: str | None, **arguments: Any) -> None:
        self.model.stored = read_checkpoint(self._checkpoint(ckpt_path), "encoder")
        with on_loopback(self.trainer):
            run(**arguments)

    def validate(self, **arguments: Any) -> None:
        self._score(self.trainer.validate, **arguments)

    def test(self, **arguments: Any) -> None:
        self._score(self.trainer.test, **arguments)


def run_command(arguments: Sequence[str], callbacks: Sequence[Callback] = ()) -> Path:
    """Runs a command line such as `fit -c configs/dann.yaml`, and returns the path of its checkpoint."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    keep_freed_memory()
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # The images are small, and its threads would fight torch's.
    try:
        with warnings.catch_warnings():
            for phrase in _NOISE:
                warnings.filterwarnings("ignore", f"(?s).*{phrase}")
            warnings.filterwarnings("ignore", category=DeprecationWarning)  # Lightning's own use of jsonargparse.
            command = _Command(
                EncoderModule,
                EncoderData,
                args=list(arguments),
                trainer_defaults=_TRAINER_DEFAULTS
                | {"callbacks": [StepProgress(), DivergenceGuard(), ChooseBest(), SaveLast(), *callbacks]},
                seed_everything_default=0,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_class=_Parser,
                parser_kwargs={"prog": "sim2real"},
            )
    finally:
        cv2.setNumThreads(threads)
    return last_checkpoint(command.trainer.default_root_dir)
