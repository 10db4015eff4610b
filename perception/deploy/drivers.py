"""From `--driver` and its options to a connected driver."""

import importlib
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perception.errors import UserError, require
from perception.runtime.drivers.base import Driver

_BUILT_IN = {
    "sim": "perception.deploy.simulated:SimulatedDriver",
    "lerobot": "perception.runtime.drivers.lerobot:LeRobotDriver",
}


def assignments(texts: Sequence[str], flag: str) -> dict[str, Any]:
    """A value is JSON where it can be, and text otherwise."""
    values = {}
    for text in texts:
        key, equals, value = text.partition("=")
        require(key and equals, f"{flag} {text} lacks a value. Give KEY=VALUE.")
        try:
            values[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            values[key] = value
    return values


def _driver_class(name: str) -> type[Driver]:
    module, colon, attribute = _BUILT_IN.get(name, name).partition(":")
    require(module and colon, f"--driver is {name}. Give {', '.join(_BUILT_IN)}, or your own as module:Class.")
    if name not in _BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        kind = getattr(importlib.import_module(module), attribute, None)
    except ImportError as error:
        raise UserError(f"The driver {name} cannot be loaded ({error}). Check its name and what it needs.") from error
    if not (isinstance(kind, type) and issubclass(kind, Driver)):
        raise UserError(f"{module} has no {attribute} that is a subclass of perception.runtime.Driver. Check the name.")
    require(not inspect.isabstract(kind), f"{name} lacks {' and '.join(sorted(kind.__abstractmethods__))}. Add that.")
    return kind


def open_driver(name: str, options: Sequence[str], policy: Path) -> Driver:
    kind, values = _driver_class(name), assignments(options, "--option")
    signature, values = inspect.signature(kind), values | ({"policy": policy} if name == "sim" else {})
    try:
        signature.bind(**values)
    except TypeError as error:
        known = ", ".join(it for it in signature.parameters if it != "policy") or "none"
        raise UserError(f"The driver {name}: {error}. Its options, each as --option KEY=VALUE: {known}.") from error
    return kind(**values)
