"""outcomes.json, which `deploy` writes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.formats.files import check_version, expecting, numbers, read_json

FORMAT_VERSION = 1
OUTCOMES = "outcomes.json"


@dataclass(frozen=True)
class Attempted:
    succeeded: bool | None
    """None if nobody judged it."""
    base_from_part: np.ndarray | None
    """(4, 4) where the robot first believed the part to be."""
    tool_path: np.ndarray
    """(T, 3) metres in the base frame, at each control step in which the policy acted."""


@dataclass(frozen=True)
class Deployment:
    simulated: bool
    policy_sha256: str | None
    attempts: list[Attempted]
    """Those in which the arm could move."""


def read_outcomes(path: Path, grasps: bool) -> Deployment:
    """The first files hold only the part's last pose, which is not its first in a task that `grasps`."""
    stored, attempts = read_json(path), []
    with expecting(path, "what `sim2real deploy` wrote"):
        check_version(path, stored["format_version"], FORMAT_VERSION)
        for it in stored["attempts"] if stored["moved"] else []:
            if it["succeeded"] is not None and it["succeeded"] not in (True, False):
                raise ValueError(f"succeeded is {it['succeeded']!r}, and not true, false or null")
            pose = it.get("first_base_from_part", None if grasps else it["base_from_part"])
            attempts.append(
                Attempted(it["succeeded"], pose and numbers(pose, 4, 4), numbers(it["tool_path"] or [], -1, 3))
            )
        return Deployment(bool(stored["simulated"]), stored.get("policy_sha256"), attempts)
