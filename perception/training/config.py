"""The typed config of `fit`, and how it is made from the nested values of a YAML file."""

import copy
import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from perception.adapt import Method, Progressive
from perception.data.config import DataConfig
from perception.encoder.pose import NetworkConfig
from perception.errors import UserError, require
from perception.formats import configs
from perception.formats.files import check_version
from perception.training.environment import quiet_lightning
from perception.training.parser import FitParser

_MAX_SEED = 2**32 - 1  # NumPy's limit.

# Where they differ from Lightning's. This package's callbacks write the checkpoints and show the progress.
_TRAINER_DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "use_distributed_sampler": False,
}


@dataclass(frozen=True)
class TrainerConfig:
    """The arguments of Lightning's Trainer."""

    max_steps: int = 6000
    default_root_dir: Path = Path("runs/encoder")
    other_arguments: dict[str, Any] = field(default_factory=dict)
    """The rest, such as `devices`, as plain values. A callback or a logger is a `class_path` with its `init_args`."""

    def to_dict(self) -> dict[str, Any]:
        named = {"max_steps": self.max_steps, "default_root_dir": str(self.default_root_dir)}
        return named | copy.deepcopy(self.other_arguments)


@dataclass(frozen=True)
class MethodConfig:
    """A subclass of `Method` and its arguments, as plain values. Each training makes its own instance."""

    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict)
    dict_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments that the class's signature does not name, which jsonargparse passes on unchecked."""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in configs.to_dict(self).items() if value}


@dataclass(frozen=True)
class ModelConfig:
    """The encoder, the adaptation methods and the optimizer."""

    network: NetworkConfig = field(default_factory=NetworkConfig)
    """The encoder's architecture."""
    methods: list[MethodConfig] | None = None
    """Adaptation methods, whose losses add."""
    start_from: Path | None = None
    """A checkpoint of the same part, whose network and weights a new training starts with."""
    learning_rate: float = 3e-3
    """The peak learning rate of the backbone."""
    head_learning_rate: float = 1e-2
    """The peak learning rate of the decoder, the heads and the methods."""
    weight_decay: float = 0.05
    """Decoupled weight decay, as in AdamW."""
    muon: bool = True
    """Train the convolutions with Muon. false uses AdamW for everything."""
    bfloat16: bool | None = None
    """Run the convolutions in bfloat16. By default, they are where the hardware has it."""

    def __post_init__(self) -> None:
        for name in ("learning_rate", "head_learning_rate"):
            rate = getattr(self, name)
            require(rate > 0, f"{name} is {rate}. It must be above 0.")
        configs.check_bounds(self, 0, inf, "weight_decay")

    def to_dict(self) -> dict[str, Any]:
        values = configs.to_dict(self)
        if self.methods:
            values["methods"] = [method.to_dict() for method in self.methods]
        return values


@dataclass(frozen=True)
class FitConfig:
    """All that `fit` needs. `make_fit_config` makes one from nested values, and checks them."""

    seed: int | bool = 0
    """The key `seed_everything`, which decides the initial weights. True picks a seed, and False seeds nothing."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    ckpt_path: str | None = None
    """The checkpoint to resume or to score. By default, last.ckpt in `trainer.default_root_dir`."""

    def to_dict(self) -> dict[str, Any]:
        """Returns every key with its value, in the current spelling, as `make_fit_config` takes them."""
        return {
            "seed_everything": self.seed,
            "trainer": self.trainer.to_dict(),
            "model": self.model.to_dict(),
            "data": configs.to_dict(self.data),
            "ckpt_path": self.ckpt_path,
        }


def make_fit_config(values: Mapping[str, Any], source: str, prefix: str = "") -> FitConfig:
    """Checks every key, type and bound of a `fit` config, and fills in the defaults.

    It imports the classes that the config names, and opens none of its paths.

    Args:
        values: What a file given to `lightning fit -c` may hold. Keys may be in either spelling.
        source: Names the values in messages, such as the file that they came from.
        prefix: Goes before each key in messages, such as "fit.".

    Raises:
        UserError: It names the key that is wrong.
    """
    with quiet_lightning():
        parsed = _parse(values, source, prefix)
        config = config_from_namespace(_config_parser(), parsed, source, prefix)
        check_trainable(config, source, prefix)
    return config


def add_config_arguments(parser: FitParser) -> None:
    """Adds the keys that `fit`, `validate` and `test` share, other than `seed_everything` and `ckpt_path`."""
    parser.add_lightning_class_args(Trainer, "trainer")
    trainer_defaults = TrainerConfig(other_arguments=_TRAINER_DEFAULTS).to_dict()
    parser.set_defaults({f"trainer.{key}": value for key, value in trainer_defaults.items()})
    parser.add_class_arguments(ModelConfig, "model", skip={"methods"}, instantiate=False, sub_configs=True)
    parser.add_argument(
        "--model.methods", type=list[Method] | None, sub_configs=True, help="Adaptation methods, whose losses add."
    )
    parser.add_class_arguments(DataConfig, "data", instantiate=False, sub_configs=True)
    parser.add_argument("--format_version", type=int, default=configs.FORMAT_VERSION, help="Of this config.")


def config_from_namespace(parser: FitParser, parsed: Namespace, source: str, prefix: str = "") -> FitConfig:
    """Turns what `parser` has parsed into a FitConfig. The parser has checked the types, and this checks the bounds."""
    values = json.loads(parser.dump(parsed, format="json", skip_none=False))
    check_version(Path(source), values["format_version"], configs.FORMAT_VERSION)
    seed = values["seed_everything"]
    require(
        seed is not None and 0 <= seed <= _MAX_SEED,
        f"{source}: {prefix}seed_everything is {seed}. Give a number from 0 to {_MAX_SEED}.",
    )
    trainer_arguments = values["trainer"]
    max_steps = trainer_arguments.pop("max_steps")
    require(max_steps is not None, f"{source}: {prefix}trainer.max_steps is null. Give a number of steps.")
    folder = Path(trainer_arguments.pop("default_root_dir") or ".")
    return FitConfig(
        seed=seed,
        trainer=TrainerConfig(max_steps, folder, trainer_arguments),
        model=configs.build(ModelConfig, values["model"], source, f"{prefix}model."),
        data=configs.build(DataConfig, values["data"], source, f"{prefix}data."),
        ckpt_path=values["ckpt_path"],
    )


def check_trainable(config: FitConfig, source: str, prefix: str = "") -> None:
    """Checks the arguments of the trainer and of the methods, and that the methods suit the data."""
    require(
        config.trainer.max_steps > 0,
        f"{source}: {prefix}trainer.max_steps must be above 0: training is counted in steps, not epochs.",
    )
    # Callbacks and loggers are left out, since making one may write a file.
    arguments = config.trainer.to_dict()
    scalar_arguments = {key: value for key, value in arguments.items() if not _names_a_class(value)}
    with naming_errors(f"{source}: {prefix}trainer"):
        Trainer(**_TRAINER_DEFAULTS | scalar_arguments)

    # A method's constructor may draw initial weights, which must not move the caller's random state.
    with naming_errors(f"{source}: {prefix}model.methods"), torch.random.fork_rng(devices=[]):
        methods = make_methods(config.model)
    for method in methods:
        name = type(method).__name__
        require(
            config.data.real or not method.uses_photos,
            f"{source}: {name} adapts to photos, but {prefix}data.real is null. Give a folder.",
        )
        require(
            config.model.start_from or not isinstance(method, Progressive),
            f"{source}: {name} freezes a trained encoder. Give one as {prefix}model.start_from.",
        )
        require(
            config.data.inputs == "rgb" or type(method).restyle is Method.restyle,
            f"{source}: {name} translates colour alone. Leave it out, or set {prefix}data.inputs to rgb.",
        )


def make_methods(config: ModelConfig) -> list[Method]:
    """Returns a new instance of each method that the config lists."""
    parser = FitParser()
    parser.add_argument("--method", type=Method)
    methods = []
    for method in config.methods or []:
        parsed = parser.parse_object({"method": method.to_dict()})
        methods.append(parser.instantiate(parsed).method)
    return methods


def make_trainer_arguments(config: TrainerConfig) -> dict[str, Any]:
    """Returns the keyword arguments of a Trainer, with an instance in place of each `class_path`."""
    parser = _config_parser()
    parsed = parser.parse_object({"trainer": config.to_dict()})
    trainer = parser.instantiate(parsed).trainer
    return dict(trainer.items(branches=True, nested=False))


@contextmanager
def naming_errors(subject: str) -> Iterator[None]:
    """Turns a constructor's complaint about its arguments into a UserError that starts with `subject`."""
    try:
        yield
    except (UserError, MisconfigurationException, ValueError) as error:
        raise UserError(f"{subject} is not valid: {error}") from error


@cache
def _config_parser() -> FitParser:
    parser = FitParser()
    parser.parses_whole_config = True
    parser.add_argument("--seed_everything", type=bool | int, default=FitConfig.seed)
    add_config_arguments(parser)
    parser.add_argument("--ckpt_path", type=str | None)
    return parser


def _names_a_class(value: object) -> bool:
    if isinstance(value, list):
        return any(_names_a_class(item) for item in value)
    return isinstance(value, dict) and "class_path" in value


def _parse(values: Mapping[str, Any], source: str, prefix: str) -> Namespace:
    require(
        isinstance(values, Mapping),
        f"{source}: {prefix.rstrip('.') or 'the config'} must hold `key: value` lines, not {values!r}.",
    )
    parser = _config_parser()
    try:
        return parser.parse_object(copy.deepcopy(dict(values)))
    except UserError as error:
        # jsonargparse's messages do not always give the whole key, so it is found by trying each alone.
        known_keys = list(parser.get_defaults().keys())
        for key, value in _dotted_items(values, known_keys):
            _check_key(key, value, known_keys, source, prefix)
        raise UserError(f"{source}: {prefix}{error}") from error


def _dotted_items(values: Mapping[str, Any], known_keys: Sequence[str], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value with its dotted key. It goes down into sections, but not into a value that is a mapping."""
    for name, value in values.items():
        key = f"{path}{name}"
        if isinstance(value, Mapping) and _is_section(key, known_keys):
            yield from _dotted_items(value, known_keys, f"{key}.")
        else:
            yield key, value


def _is_section(key: str, known_keys: Sequence[str]) -> bool:
    return any(known.startswith(f"{key}.") for known in known_keys)


def _check_key(key: str, value: Any, known_keys: Sequence[str], source: str, prefix: str) -> None:
    parser = _config_parser()
    try:
        parser.parse_object({key: copy.deepcopy(value)})
    except UserError as error:
        name = parser.current_key(key).removesuffix("+")
        if name in known_keys or _is_section(name, known_keys):
            raise UserError(f"{source}: {prefix}{key} is {value!r}, which is not valid. {error}") from error
        similar = difflib.get_close_matches(name.lower(), known_keys, n=1, cutoff=0.8)
        fix = f"Did you mean {prefix}{similar[0]}?" if similar else "`sim2real fit --help-all` lists every key."
        raise UserError(f"{source}: unknown key {prefix}{key}. {fix}") from error
