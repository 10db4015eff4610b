"""Finds Isaac Sim and the cards that it can draw on, without starting it."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from perception.errors import UserError, require
from perception.formats.files import read_text
from perception.machine import query_cards

NOT_FOUND = "Isaac Sim is not in this environment, and neither --isaac-python nor ISAACSIM_PATH names it"
_ADVICE = "Give --isaac-python Isaac Sim's python.sh, or the python of an environment that has it."

# The A100, H100, H200 and B200 have no ray-tracing cores.
_RAY_TRACING_CARD_NAME = re.compile(r"RTX|\b(A2|A10G?|A16|A40|L4|L20|L40S?|T4|GB10)\b")
_FIND_ISAAC_PROGRAM = "import importlib.util, sys; sys.exit(importlib.util.find_spec('isaacsim') is None)"
_PRINT_VERSION_PROGRAM = "import importlib.metadata as metadata; print(metadata.version('isaacsim'))"
_FIND_ISAAC_TIMEOUT_SECONDS = 120
_FIRST_RELEASE_WITH_TILES = 6  # Those of 5.1 can be black.


@dataclass(frozen=True)
class Isaac:
    """An installation of Isaac Sim on this machine."""

    python: Path
    gpus: tuple[int, ...]
    """The RTX cards, as nvidia-smi numbers them. There may be none."""
    timeout: float
    """Seconds after which a step counts as hung."""
    release: int | None = None
    """The major version, if it could be found."""

    @property
    def draws_tiles(self) -> bool:
        return (self.release or 0) >= _FIRST_RELEASE_WITH_TILES


def find_isaac(given: Path | None = None, timeout: float = 120) -> Isaac | None:
    """Looks for Isaac Sim in the given interpreter, which must have it, or else in this one and in ISAACSIM_PATH."""
    python = _find_interpreter() if given is None else _check_interpreter(given)
    if python is None:
        return None
    return Isaac(python, rtx_cards(), timeout, _read_release(python))


def _read_release(python: Path) -> int | None:
    """NVIDIA's archive has a VERSION file beside python.sh, and pip's installation has its metadata."""
    version_file = python.with_name("VERSION")
    version = read_text(version_file) if version_file.is_file() else _run(python, _PRINT_VERSION_PROGRAM).stdout
    major_version = re.search(r"^(\d+)\.\d", version, re.MULTILINE)
    return int(major_version[1]) if major_version else None


def _run(python: Path, program: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [python, "-c", program],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_FIND_ISAAC_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{python} cannot be run ({error}). {_ADVICE}") from error


def _find_interpreter() -> Path | None:
    if find_spec("isaacsim"):
        return Path(sys.executable)
    folder = os.environ.get("ISAACSIM_PATH")
    if folder and Path(folder, "python.sh").is_file():
        return Path(folder, "python.sh").absolute()
    return None


def _check_interpreter(given: Path) -> Path:
    """Returns the absolute path of an interpreter that has Isaac Sim, given its folder, its path or its command."""
    python = given.expanduser()
    python = python / "python.sh" if python.is_dir() else Path(shutil.which(python) or python)
    # Links are not resolved, since a virtual environment's python is a link to one that lacks its packages.
    python = python.absolute()
    require(_run(python, _FIND_ISAAC_PROGRAM).returncode == 0, f"{python} has no isaacsim package. {_ADVICE}")
    return python


def rtx_cards() -> tuple[int, ...]:
    """The nvidia-smi indices of the cards that have ray-tracing cores and are within CUDA_VISIBLE_DEVICES."""
    cards = query_cards("index", "uuid", "name")
    return tuple(
        int(index) for index, uuid, name in cards if _RAY_TRACING_CARD_NAME.search(name) and _is_visible(index, uuid)
    )


def _is_visible(index: str, uuid: str) -> bool:
    """Applies CUDA_VISIBLE_DEVICES."""
    # The variable lists indices or prefixes of UUIDs, and every UUID starts with "GPU-".
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",")
    visible = tuple(entry.strip() for entry in entries if entry.strip())
    return index in visible or uuid.startswith(visible)
