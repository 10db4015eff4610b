"""The schema and the reader of outcomes.json, in which `deploy` records what happened on the robot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

import numpy as np

from perception.formats.files import check_version, expecting, numbers, read_json
from perception.formats.migrations import upgrade_outcomes

FORMAT_VERSION = 1
OUTCOMES = "outcomes.json"


class VerdictRecord(TypedDict):
    """The keys of an attempt that say whether it worked. A driver's verdict may add keys of its own."""

    succeeded: bool | None
    """None if nobody judged the attempt."""
    miss_m: NotRequired[float]
    """The final distance from the task's goal, which only the simulated arm knows."""
    judged_by: NotRequired[Literal["simulation", "operator"]]


class AttemptRecord(VerdictRecord):
    """One run of the policy from the home position, as outcomes.json stores it."""

    gave_up: str | None
    """The reason for which the arm held still for too long, if that ended the attempt."""
    seconds: float
    held_seconds: dict[str, float]
    """How long the arm held still, by reason."""
    late_steps: int
    """The number of control steps that began well after they were due."""
    frames: int
    tracked_frames: int
    median_latency_s: float | None
    """From a camera frame to the joint targets that depend on it. None if no latency was measured."""
    latency_95_s: float | None
    first_base_from_part: list[list[float]] | None
    """(4, 4) the part's estimated pose when the policy first acted. A pixel policy estimates none."""
    base_from_part: list[list[float]] | None
    """(4, 4) the part's estimated pose at the end."""
    first_part_centre: NotRequired[list[float] | None]
    """(3,) metres in the base frame: the part's estimated centre when the policy first acted."""
    joint_path: list[list[float]]
    """(T, J) joint positions, at each control step in which the policy acted."""
    tool_path: list[list[float]] | None
    """(T, 3) metres in the base frame, at the same steps. None if the calibration has no kinematic chain."""


class DeploymentRecord(TypedDict):
    """The whole of outcomes.json."""

    format_version: int
    folder: str
    attempts: list[AttemptRecord]
    task: str
    policy_sha256: str | None
    """None in files from before it was recorded."""
    driver: str
    simulated: bool
    moved: bool
    """False for a dry run."""
    stopped: str | None
    """The error that ended the command early, if one did."""
    camera_delay_s: float | None
    """None if it has never been measured."""
    signals: list[str]
    """The names of the excitation signals that were played in place of the policy."""
    trained_latency_s: float
    """The longest camera delay that the policy was trained with."""
    warnings: NotRequired[list[str]]
    """Of cameras that were not where a pixel policy was trained with them."""


@dataclass(frozen=True)
class AttemptOutcome:
    """What a report needs of one attempt."""

    succeeded: bool | None
    """None if nobody judged the attempt."""
    base_from_part: np.ndarray | None
    """(4, 4) the part's estimated pose when the policy first acted."""
    tool_path: np.ndarray
    """(T, 3) metres in the base frame, at each control step in which the policy acted."""
    part_centre: np.ndarray | None = None
    """(3,) the part's estimated centre when the policy first acted."""


@dataclass(frozen=True)
class Deployment:
    """What a report needs of one outcomes.json."""

    simulated: bool
    policy_sha256: str | None
    attempts: list[AttemptOutcome]
    """Empty for a dry run, in which the arm could not move."""


def read_outcomes(path: Path, grasps: bool) -> Deployment:
    """Reads outcomes.json. `grasps` says whether the task moves the part."""
    stored = read_json(path)
    with expecting(path, "what `sim2real deploy` wrote"):
        check_version(path, stored["format_version"], FORMAT_VERSION)
        record = cast(DeploymentRecord, upgrade_outcomes(stored, grasps))
        attempts = []
        if record["moved"]:
            attempts = [_read_attempt(attempt) for attempt in record["attempts"]]
        return Deployment(bool(record["simulated"]), record["policy_sha256"], attempts)


def _read_attempt(record: AttemptRecord) -> AttemptOutcome:
    succeeded = record["succeeded"]
    if succeeded not in (True, False, None):
        raise ValueError(f"succeeded is {succeeded!r}, and not true, false or null")
    first_pose = record["first_base_from_part"]
    base_from_part = numbers(first_pose, 4, 4) if first_pose else None
    first_centre = record.get("first_part_centre")
    part_centre = numbers(first_centre, 3) if first_centre else None
    return AttemptOutcome(succeeded, base_from_part, numbers(record["tool_path"] or [], -1, 3), part_centre)
