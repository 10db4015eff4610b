"""`sim2real identify` on a LeRobot dataset, whose episodes were not made for it."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.files import locked
from perception.formats.joint_logs import JointLog
from perception.formats.lerobot.dataset import LeRobotDataset
from perception.formats.lerobot.joints import GRIPPER, ArmChoice, read_arm_logs
from perception.formats.robots import read_robot
from perception.robot.model.servo_presets import preset_overrides
from perception.robot.model.skeleton import simple_joints
from perception.robot.sysid.contacts import find_stops, free_stretches
from perception.robot.sysid.fitting import fit_offsets, fit_servos
from perception.robot.sysid.job import FittedValue, IdentificationResult, write_results
from perception.robot.sysid.plant import Plant, Recording

_HELD_OUT_FRACTION = 0.2
_STRETCH_SECONDS = 2.5
_STRETCHES = 16
_RUN_IN = 0.25  # The fraction of a stretch that is not scored, since its replay starts at rest and the arm did not.
# Slow motion fixes the ratios of a servo's settings far better than each. Drawn apart, wide ranges would lose that.
_MAX_RANGE_HALF_WIDTH = 0.3
_RANGE_MARGIN = np.radians(25)  # By which readings may exceed the model's limits.


def read_free_joints(source: Path, robot: Path, choice: ArmChoice) -> tuple[list[JointLog], Plant]:
    """The episodes without the gripper, which squeezes things, and the plant on which they were recorded."""
    model = read_robot(robot, whole=True)[1]
    model_joints = [model.joint(joint).name for joint in simple_joints(model)]
    logs = read_arm_logs(LeRobotDataset(source), model_joints, choice)
    joints = [joint for joint in logs[0].joints if joint != GRIPPER]
    require(joints, f"{source} has no joint of {robot} but its gripper. Give the --robot that was recorded.")
    columns = [logs[0].joints.index(joint) for joint in joints]
    logs = [
        replace(
            log,
            joints=joints,
            command=log.command[:, columns],
            position=log.position[:, columns],
            enabled=log.enabled[:, columns],
        )
        for log in logs
    ]
    for joint, readings in zip(joints, np.vstack([log.position for log in logs]).T, strict=True):
        low, high = model.joint(joint).range
        require(
            not model.joint(joint).limited[0]
            or low - _RANGE_MARGIN < readings.min() <= readings.max() < high + _RANGE_MARGIN,
            f"{joint} reads from {readings.min():.2f} to {readings.max():.2f} rad, and {robot} allows {low:.2f} to "
            f"{high:.2f}. Check --units, and that the arm was calibrated with its zeros in the middle of its ranges.",
        )
    return logs, Plant(model, joints, preset_overrides(model, joints, "auto", robot))


def split_episodes(logs: list[JointLog]) -> tuple[list[JointLog], list[JointLog]]:
    """Those that are fitted, and the last fifth, which decides nothing."""
    require(len(logs) > 1, "There is one episode, so none could be held out. Record at least two.")
    held_out_count = math.ceil(_HELD_OUT_FRACTION * len(logs))
    return logs[:-held_out_count], logs[-held_out_count:]


def identify_episodes(source: Path, out: Path, robot: Path, choice: ArmChoice, seed: int = 0) -> IdentificationResult:
    """Fits the servos and the joints' offsets to stretches of free motion, and scores them on whole episodes."""
    logs, plant = read_free_joints(source, robot, choice)
    training_logs, held_out_logs = split_episodes(logs)
    stops = find_stops(training_logs)
    plant.limit_by(stops)
    stretches = free_stretches(training_logs, stops, _STRETCH_SECONDS, _STRETCHES)
    say(f"Fitting {len(stretches)} stretches of free motion from {len(training_logs)} episodes.")
    training = Recording(plant, stretches, (_RUN_IN, 1))
    with locked(out):
        fit = fit_servos(training, np.random.default_rng(seed))
        fit, offsets = fit_offsets(training, fit)
        plant.offsets = offsets.applied
        held_out = Recording(plant, held_out_logs)
        spec = read_robot(robot, whole=True)[0]
        result = write_results(out, spec, robot, fit, None, training, held_out, _MAX_RANGE_HALF_WIDTH)
    result["holdout"] = f"the last {len(held_out_logs)} episode(s)"
    result["joint_offsets"] = {
        joint: FittedValue(value=float(value), interval_95=interval.tolist())
        for joint, value, interval in zip(plant.joints, offsets.applied, offsets.intervals, strict=True)
    }
    result["stops"] = {
        joint: [None if np.isinf(end) else float(end) for end in ends]
        for joint, ends in zip(plant.joints, stops.T, strict=True)
    }
    return result
