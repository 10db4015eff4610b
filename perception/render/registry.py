"""The render back ends that `--backend` can name, and the choice among them.

To add one, write a class in `backends/` that follows `Backend` and `BackendFactory`, and add its line to `_BACKENDS`.
The command line imports this module for `--help`, so at import it must need nothing heavy, not even numpy.
"""

from __future__ import annotations

import pkgutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from perception.console import quiet, say
from perception.errors import UserError, require

if TYPE_CHECKING:
    from perception.render.backends.base import Backend, BackendFactory
    from perception.render.config import RenderConfig

AUTO = "auto"

_BACKENDS = {
    "replicator": "perception.render.backends.replicator:Replicator",
    "warp": "perception.render.backends.warp:Warp",
}
"""Each back end's factory, as `module:name`. `auto` takes the first usable one, and Warp is usable everywhere."""


@dataclass(frozen=True)
class BackendOptions:
    """Settings of this machine. Unlike those in `RenderConfig`, they do not affect the frames."""

    isaac_python: Path | None = None
    """Isaac Sim's interpreter. Without it, this environment and ISAACSIM_PATH are searched."""
    isaac_timeout: float = 120
    """Seconds after which a step of Isaac Sim counts as hung."""


def backend_names() -> tuple[str, ...]:
    """The registered names, in `auto`'s order of preference. `auto` itself is not among them."""
    return tuple(_BACKENDS)


def choose_backend(name: str, config: RenderConfig, options: BackendOptions, out: Path | str | None = None) -> Backend:
    """Creates the back end called `name`. For `auto`, it also says which one it picked and why.

    Args:
        name: One of `backend_names()`, or `auto`.
        config: What is to be rendered.
        options: Where the back ends find their tools on this machine.
        out: The dataset's folder or URL. With `auto`, a dataset that has been started there keeps its back end.
    """
    if name == AUTO:
        name, reason = _pick_automatically(options, out)
        say(f"Picked --backend {name}: {reason}.")
    require(name in _BACKENDS, f"There is no back end called {name}. Use one of {', '.join([AUTO, *_BACKENDS])}.")
    return _load_factory(name).create(config, options)


def other_usable_backends(chosen: Backend, config: RenderConfig, options: BackendOptions) -> list[Backend]:
    """Those that could render the same config on this machine."""
    others = []
    for name in _BACKENDS:
        factory = _load_factory(name)
        if name != chosen.inputs["backend"] and factory.availability(options).usable:
            with suppress(UserError), quiet():
                others.append(factory.create(config, options))
    return others


def _load_factory(name: str) -> BackendFactory:
    return pkgutil.resolve_name(_BACKENDS[name])


def _pick_automatically(options: BackendOptions, out: Path | str | None) -> tuple[str, str]:
    """Returns a back end's name, and the reason for picking it."""
    started_with = _backend_of_dataset(out) if out else None
    if started_with in _BACKENDS:
        return started_with, f"{out} was started with it"

    obstacles: list[str] = []
    for name in _BACKENDS:
        availability = _load_factory(name).availability(options)
        if availability.usable:
            # Whoever gets a fallback wants to know what is wrong with the preferred back ends.
            return name, "; ".join(obstacles) or availability.reason
        obstacles.append(availability.reason)
    raise AssertionError("Warp is usable everywhere")


def _backend_of_dataset(out: Path | str) -> str | None:
    """The name of the back end that rendered the shards in `out`, or None if there are none."""
    from perception.formats.dataset import stored_manifest
    from perception.formats.store import open_store

    manifest = stored_manifest(open_store(out))
    if manifest is None or not manifest.shards:
        return None
    name = manifest.inputs.get("backend")
    return "warp" if name == "rasterizer" else name  # That is Warp, for a workcell.
