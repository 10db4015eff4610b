"""One arm's columns of a LeRobot dataset, as joint logs in the robot model's names and units.

LeRobot stores no units. An SO-100 or SO-101 records degrees about the middle of each joint's range, or -100 to 100
over that range. Its gripper is in percent of its travel either way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import expecting, numbers, read_json
from perception.formats.joint_logs import JointLog
from perception.formats.lerobot.dataset import ACTION, OUR_INFO, STATE, LeRobotDataset

GRIPPER = "gripper"

_RADIANS_PER_COUNT = 2 * math.pi / 4096  # Of the STS3215's encoder.
_DEGREES_PER_COUNT = 360 / 4095  # As LeRobot has it.
_GRIPPER_CLOSED = math.radians(-10)  # The angle of so101_new_calib at 0 percent.
_MIN_DISTINCT_READINGS = 20  # Of a joint, for its resolution to show.
_MAX_COUNT_ERROR = 0.02
_MAX_NORMALIZED = 100.5


@dataclass(frozen=True)
class ArmChoice:
    """What the user says of a dataset's columns."""

    arm: str | None = None
    """Such as `left`, for the columns that start so."""
    units: str | None = None
    """`degrees`, `radians`, or `normalized` for -100 to 100."""
    calibration: Path | None = None
    """LeRobot's calibration file of that arm."""


class Conversion(NamedTuple):
    """A position in the model is the dataset's value times the scale, plus the zero."""

    scale: float
    zero: float = 0.0


def read_arm_logs(dataset: LeRobotDataset, model_joints: Sequence[str], choice: ArmChoice) -> list[JointLog]:
    """One log for each episode, of those of `model_joints` that the dataset has, in that order."""
    state_columns = _columns(dataset, STATE, model_joints, choice.arm)
    prefix = next(iter(state_columns.values())).prefix
    action_columns = _columns(dataset, ACTION, model_joints, prefix.rstrip("_") or None)
    joints = [joint for joint in state_columns if joint in action_columns]
    state_indices = [state_columns[joint].position for joint in joints]
    action_indices = [action_columns[joint].position for joint in joints]
    for episode in dataset.episodes:
        is_whole = (episode.state.shape[1], episode.action.shape[1]) == (
            len(dataset.names(STATE)),
            len(dataset.names(ACTION)),
        )
        require(is_whole, f"{dataset.folder}: info.json names other columns than episode {episode.index} has.")
        is_finite = (
            np.isfinite(episode.state[:, state_indices]).all() and np.isfinite(episode.action[:, action_indices]).all()
        )
        require(is_finite, f"{dataset.folder}: episode {episode.index} has missing values. Delete that episode.")
        is_ordered = (np.diff(episode.time) > 0).all()
        require(is_ordered, f"{dataset.folder}: time goes back in episode {episode.index}. Delete that episode.")

    readings = np.vstack([episode.state[:, state_indices] for episode in dataset.episodes])
    scales, zeros = np.transpose(_conversions(dataset, dict(zip(joints, readings.T, strict=True)), prefix, choice))
    return [
        JointLog(
            name=f"episode {episode.index}",
            joints=joints,
            time=episode.time - episode.time[0],
            command=episode.action[:, action_indices] * scales + zeros,
            position=episode.state[:, state_indices] * scales + zeros,
            enabled=np.ones((len(episode.time), len(joints)), bool),
        )
        for episode in dataset.episodes
    ]


class _Column(NamedTuple):
    position: int
    prefix: str
    """What its name has before the joint's, such as `left_`."""


def _columns(dataset: LeRobotDataset, key: str, model_joints: Sequence[str], arm: str | None) -> dict[str, _Column]:
    """The columns of one arm, by joint. Without `arm`, it is the first."""
    names = dataset.names(key)
    columns_by_prefix: dict[str, dict[str, _Column]] = {}
    for position, name in enumerate(name.removesuffix(".pos") for name in names):
        joint = max((joint for joint in model_joints if f"_{name}".endswith(f"_{joint}")), key=len, default=None)
        if joint is not None:
            prefix = name.removesuffix(joint)
            columns_by_prefix.setdefault(prefix, {})[joint] = _Column(position, prefix)
    require(
        columns_by_prefix,
        f"{dataset.folder}: {key} has {', '.join(names)}, and the robot has {', '.join(model_joints)}. "
        "Give the --robot whose joints have those names.",
    )
    arms = [prefix.rstrip("_") for prefix in columns_by_prefix]
    if arm is None and len(arms) > 1 and key == STATE:
        say(f"{dataset.folder} has the arms {' and '.join(arms)}. This uses {arms[0]}: --arm chooses another.")
    if arm is not None and arm not in arms:
        choices = f"Choose among {', '.join(arms)}." if any(arms) else "It has only one, so leave --arm out."
        raise UserError(f"{dataset.folder} has no arm called {arm} in its {key}. {choices}")
    columns = list(columns_by_prefix.values())[0 if arm is None else arms.index(arm)]
    return {joint: columns[joint] for joint in model_joints if joint in columns}


def _conversions(
    dataset: LeRobotDataset, readings: dict[str, np.ndarray], prefix: str, choice: ArmChoice
) -> list[Conversion]:
    if dataset.our_info is not None:
        require(
            not (choice.units or choice.calibration),
            f"{dataset.folder} states its units. Leave out --units and --calibration.",
        )
        with expecting(dataset.folder / OUR_INFO, "the units of each joint"):
            return [Conversion(*numbers(dataset.our_info["joints"][joint], 2).tolist()) for joint in readings]

    arm_readings = {joint: values for joint, values in readings.items() if joint != GRIPPER}
    units = choice.units or _infer_units(dataset, arm_readings, choice.calibration)
    if units == "radians":
        return [Conversion(1.0)] * len(readings)
    ranges = _read_ranges(choice.calibration, list(readings), prefix) if choice.calibration else {}
    require(
        units == "degrees" or ranges,
        f"Readings from -100 to 100 need the arm's ranges. Give its LeRobot calibration file with --calibration: "
        f"it is below ~/.cache/huggingface/lerobot/calibration/robots/ on the machine that recorded {dataset.folder}.",
    )
    conversions = []
    for joint, values in readings.items():
        if joint == GRIPPER:
            travel = ranges[joint] if ranges else _gripper_counts(dataset, values)
            conversions.append(Conversion(travel / 100 * _RADIANS_PER_COUNT, _GRIPPER_CLOSED))
        elif units == "degrees":
            conversions.append(Conversion(_RADIANS_PER_COUNT / _DEGREES_PER_COUNT))
        else:
            conversions.append(Conversion(ranges[joint] / 200 * _RADIANS_PER_COUNT))
    return conversions


def _infer_units(dataset: LeRobotDataset, readings: dict[str, np.ndarray], calibration: Path | None) -> str:
    """Degrees show as such: every joint's readings are then a whole number of the encoder's counts apart."""
    counts = [np.diff(np.unique(values)) / _DEGREES_PER_COUNT for values in readings.values()]
    telling = [steps for steps in counts if len(steps) >= _MIN_DISTINCT_READINGS]
    has_degree_steps = len(telling) > 1 and all(
        np.abs(steps - steps.round().clip(min=1)).max() < _MAX_COUNT_ERROR for steps in telling
    )
    if calibration is None:
        require(
            has_degree_steps,
            f"{dataset.folder} does not state its joints' units. If they are -100 to 100, as LeRobot records without "
            "use_degrees, give the arm's calibration file with --calibration. Otherwise give --units.",
        )
        say("The readings are in degrees, going by their resolution.")
        return "degrees"
    exceeds_range = any(np.abs(values).max() > _MAX_NORMALIZED for values in readings.values())
    require(
        not (has_degree_steps or exceeds_range),
        f"--calibration means readings from -100 to 100, but those of {dataset.folder} look like degrees. "
        "Say which with --units.",
    )
    return "normalized"


def _gripper_counts(dataset: LeRobotDataset, percent: np.ndarray) -> float:
    """The gripper's travel in counts of its encoder, from the resolution of its readings."""
    steps = np.diff(np.unique(percent))
    counts = 100 / steps.min() if len(steps) else 0
    if not 500 < counts < 4096:
        counts = math.radians(110) / _RADIANS_PER_COUNT
        say(f"{dataset.folder} does not show how far its gripper opens, so 110 degrees are assumed. See --calibration.")
    return float(counts)


def _read_ranges(path: Path, joints: Sequence[str], prefix: str) -> dict[str, float]:
    """Each joint's range in counts of its encoder."""
    stored = read_json(path)
    ranges = {}
    with expecting(path, f"LeRobot's calibration, with range_min and range_max for each of {', '.join(joints)}"):
        for joint in joints:
            motor = stored[prefix + joint] if prefix + joint in stored else stored[joint]
            ranges[joint] = float(numbers(motor["range_max"]) - numbers(motor["range_min"]))
            require(0 < ranges[joint] <= 4096, f"{path}: the range of {joint} is empty or too wide. Calibrate again.")
            require(not motor.get("drive_mode"), f"{path} reverses {joint}, as no SO-101 does. Record in degrees.")
    return ranges
