"""The commands `fit`, `validate` and `test`: LightningCLI parses them into a `FitConfig` for `fit.py`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import set_parsing_settings
from lightning import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from perception.errors import UserError
from perception.training.callbacks import last_checkpoint
from perception.training.config import FitConfig, add_config_arguments, check_trainable, config_from_namespace
from perception.training.divergence import Diverged
from perception.training.environment import quiet_lightning
from perception.training.fit import fit, score
from perception.training.parser import FitParser, ParseError

_SOURCE = "The config"


class _CommandLine(LightningCLI):
    """LightningCLI's parsing, help and --print_config, without its seeding, instantiating and running."""

    fit_config: FitConfig

    def __init__(self, arguments: Sequence[str]) -> None:
        # The help shows the docstrings of the config's fields. Reading them takes a second, so nothing else does.
        set_parsing_settings(docstring_parse_attribute_docstrings="--help" in arguments)
        super().__init__(
            args=list(arguments),
            seed_everything_default=FitConfig.seed,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=FitParser,
            parser_kwargs={"prog": "sim2real"},
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        hidden_arguments = LightningCLI.subcommands()
        return {name: hidden_arguments[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def init_parser(self, **options: Any) -> LightningArgumentParser:
        parser = super().init_parser(**options)
        assert isinstance(parser, FitParser)
        parser.parses_whole_config = True
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        assert isinstance(parser, FitParser)
        add_config_arguments(parser)

    def instantiate_classes(self) -> None:
        parser = self._parser(self.subcommand)
        assert isinstance(parser, FitParser)
        self.fit_config = config_from_namespace(parser, self.config[self.subcommand], _SOURCE)

    def _parse_ckpt_path(self) -> None:
        """Checkpoints hold no hyperparameters to parse, and a damaged one is reported where it is read."""

    def _set_seed(self) -> None:
        """`fit` and `score` seed, so that the command and the function give the same weights."""

    def _run_subcommand(self, subcommand: str) -> None:
        """`run_command` runs it."""


def run_command(arguments: Sequence[str], callbacks: Sequence[Callback] = ()) -> Path:
    """Runs a command line such as `fit -c configs/dann.yaml`, and returns the path of its last.ckpt.

    Raises:
        Diverged: The loss diverged. As any UserError does, it ends the command with exit status 2.
    """
    with quiet_lightning():
        try:
            command = _CommandLine(arguments)
        except ParseError as error:
            raise UserError(f"{error}\nCheck the config and the flags; --help-all lists every key.") from error
        config = command.fit_config
        if command.subcommand in ("validate", "test"):
            score(config, command.subcommand, command.config[command.subcommand].verbose, callbacks)
            return last_checkpoint(config.trainer.default_root_dir)
        check_trainable(config, _SOURCE)
    result = fit(config, callbacks)
    if result.diverged:
        raise Diverged(result.divergence_message)
    return result.last_checkpoint
