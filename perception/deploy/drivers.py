"""From the flags `--driver`, `--option` and `--limit` to a connected driver and its safety limits."""

import importlib
import inspect
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from perception.deploy.guard import reporting_driver_errors
from perception.errors import UserError, require
from perception.runtime.control.limits import Limits
from perception.runtime.drivers.base import Driver

SIMULATED_DRIVER = "sim"
_UNCALIBRATED_MARGIN = 0.15  # Radians.
_BUILT_IN_DRIVERS = {
    SIMULATED_DRIVER: "perception.deploy.simulated:SimulatedDriver",
    "lerobot": "perception.runtime.drivers.lerobot:LeRobotDriver",
    "ros2": "perception.runtime.ros.driver:Ros2Driver",
}


@dataclass(frozen=True)
class Connection:
    """The flags that all commands which talk to an arm have in common."""

    driver: str
    """A built-in driver's name, or `module:Class`."""
    options: Sequence[str]
    """Arguments for the driver's constructor, each as KEY=VALUE."""
    source: str | None
    """A webcam to use in place of the driver's own camera."""
    limits: Sequence[str]
    """Fields of `Limits`, each as KEY=VALUE."""
    moves: bool
    """Whether commands are sent to the arm. Without it, the run is a dry run."""
    more_sources: Sequence[str] = ()
    """As `source`, for a pixel policy's cameras after the first."""

    def parse_limits(self) -> Limits:
        values = _parse_assignments(self.limits, "--limit")
        known = [field.name for field in fields(Limits)]
        for name in values:
            require(name in known, f"--limit {name} is unknown. Choose among {', '.join(known)}.")
        return Limits(**values)

    def uncalibrated_limits(self) -> Limits:
        """While the joints' offsets are unknown, a hard stop may be nearer than it seems, so the margin is wider."""
        limits = self.parse_limits()
        return replace(limits, margin=max(limits.margin, _UNCALIBRATED_MARGIN))

    def open_driver(self, policy: Path | None = None) -> Driver:
        """Connects to the arm. The simulated driver builds its workcell from the `policy` file."""
        driver_class = _load_driver_class(self.driver)
        arguments = _parse_assignments(self.options, "--option")
        if self.driver == SIMULATED_DRIVER:
            arguments["policy"] = policy
        signature = inspect.signature(driver_class)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            known = ", ".join(name for name in signature.parameters if name != "policy") or "none"
            message = f"The driver {self.driver}: {error}. Its options, each as --option KEY=VALUE: {known}."
            raise UserError(message) from error
        with reporting_driver_errors("connecting"):
            return driver_class(**arguments)


def _parse_assignments(texts: Sequence[str], flag: str) -> dict[str, Any]:
    """Parses KEY=VALUE pairs. A value is read as JSON where it can be, and as text otherwise."""
    values = {}
    for text in texts:
        key, equals, value = text.partition("=")
        require(key and equals, f"{flag} {text} lacks a value. Give KEY=VALUE.")
        try:
            values[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            values[key] = value
    return values


def _load_driver_class(name: str) -> type[Driver]:
    module_name, colon, class_name = _BUILT_IN_DRIVERS.get(name, name).partition(":")
    require(
        module_name and colon,
        f"--driver is {name}. Give {', '.join(_BUILT_IN_DRIVERS)}, or your own as module:Class.",
    )
    if name not in _BUILT_IN_DRIVERS and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with reporting_driver_errors("being imported"):
        try:
            driver_class = getattr(importlib.import_module(module_name), class_name, None)
        except ImportError as error:
            message = f"The driver {name} cannot be loaded ({error}). Check its name and what it needs."
            raise UserError(message) from error

    if not (isinstance(driver_class, type) and issubclass(driver_class, Driver)):
        raise UserError(
            f"{module_name} has no {class_name} that is a subclass of perception.runtime.Driver. Check the name."
        )
    unimplemented = sorted(driver_class.__abstractmethods__)
    require(not unimplemented, f"{name} lacks {' and '.join(unimplemented)}. Add that.")
    return driver_class
