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

# A100, H100, H200 and B200 have no ray-tracing cores.
_RAY_TRACING_CARD = re.compile(r"RTX|\b(A2|A10G?|A16|A40|L4|L20|L40S?|T4|GB10)\b")
_HAS_ISAAC = "import importlib.util as it, sys; sys.exit(it.find_spec('isaacsim') is None)"
NOT_FOUND = "Isaac Sim is not in this environment, and neither --isaac-python nor ISAACSIM_PATH names it"


@dataclass(frozen=True)
class Isaac:
    python: Path
    gpus: tuple[int, ...]
    """The RTX cards, as nvidia-smi numbers them. There may be none."""
    timeout: float
    """Seconds after which a frame counts as hung."""


def rtx_cards() -> tuple[int, ...]:
    """Kit draws through Vulkan, which ignores CUDA_VISIBLE_DEVICES, so that is applied here."""
    try:
        query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    allowed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-").split(",") if name.strip()]
    return tuple(
        int(index)
        for index, uuid, name in re.findall(r"^(\d+), (\S+), (.+)$", listing, re.MULTILINE)
        if _RAY_TRACING_CARD.search(name) and (index in allowed or uuid.startswith(tuple(allowed)))
    )


def _interpreter(given: Path) -> Path:
    """Not resolved: a virtual environment's python is a link to one without its packages."""
    path = given.expanduser()
    path = (path / "python.sh" if path.is_dir() else Path(shutil.which(path) or path)).absolute()
    advice = "Give --isaac-python Isaac Sim's python.sh, or the python of an environment that has it."
    try:
        answer = subprocess.run(
            [path, "-c", _HAS_ISAAC], stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"{path} cannot be run ({error}). {advice}") from error
    require(answer.returncode == 0, f"{path} has no isaacsim package. {advice}")
    return path


def find_isaac(given: Path | None = None, timeout: float = 120) -> Isaac | None:
    """The given interpreter, which must be right; or else this one, or the one in ISAACSIM_PATH."""
    if given is not None:
        return Isaac(_interpreter(given), rtx_cards(), timeout)
    if find_spec("isaacsim"):
        return Isaac(Path(sys.executable), rtx_cards(), timeout)
    folder = os.environ.get("ISAACSIM_PATH")
    if folder and Path(folder, "python.sh").is_file():
        return Isaac(Path(folder, "python.sh").absolute(), rtx_cards(), timeout)
    return None
