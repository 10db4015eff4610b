"""Lightning's argument parser, made to take config keys in either spelling and to raise UserError."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from perception.adapt import CycleGAN
from perception.errors import UserError, require
from perception.formats.migrations import current_key_path

_DATA_KEY = re.compile(r"((fit|validate|test)\.)?data\.")


class ParseError(UserError):
    """An unknown key or a value of the wrong type, in jsonargparse's words."""


class FitParser(LightningArgumentParser):
    """Parses `fit` configs and flags.

    jsonargparse also makes one of these for the `init_args` of each `class_path`. Of those, only CycleGAN's renames
    any key, so a user's own class gets its arguments as they were written.
    """

    parses_whole_config = False
    _parses_cyclegan = False

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ParseError(message.strip()) from ex

    def add_class_arguments(self, class_type: Any, *arguments: Any, **options: Any) -> list[str]:
        if class_type is CycleGAN:
            self._parses_cyclegan = True
        return super().add_class_arguments(class_type, *arguments, **options)

    def parse_args(self, args: Sequence[str], *arguments: Any, **options: Any) -> Namespace:  # type: ignore[override]
        flags = [self._current_flag(argument) for argument in args]
        return super().parse_args(flags, *arguments, **options)

    def current_key(self, key: str) -> str:
        """Returns a dotted key in the current spelling. It may end in the + that appends to a list."""
        name = key.removesuffix("+")
        suffix = key[len(name) :]
        if self._parses_cyclegan:
            return current_key_path(name, "CycleGAN") + suffix
        if self.parses_whole_config and _DATA_KEY.match(name):
            return current_key_path(name) + suffix
        return key

    def _current_flag(self, argument: str) -> str:
        if not argument.startswith("--"):
            return argument
        key, equals, value = argument.removeprefix("--").partition("=")
        return f"--{self.current_key(key)}{equals}{value}"

    def _apply_actions(self, cfg: Any, parent_key: str = "", *arguments: Any, **options: Any) -> Namespace:
        # Every mapping passes through here, from a file, a flag's value or a dict. jsonargparse has no public hook.
        values = cfg.as_dict() if isinstance(cfg, Namespace) else cfg
        renamed = self._with_current_keys(values, f"{parent_key}." if parent_key else "")
        if renamed != values:
            cfg = renamed
        return super()._apply_actions(cfg, parent_key, *arguments, **options)

    def _with_current_keys(self, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        renamed = {}
        written_as: dict[str, str] = {}
        for key, value in values.items():
            name = self.current_key(f"{prefix}{key}").split(".", prefix.count("."))[-1]
            require(
                name not in renamed,
                f"{prefix}{written_as.get(name)} and {prefix}{key} are two names of one key. Keep one.",
            )
            written_as[name] = key
            renamed[name] = self._with_current_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        return renamed
