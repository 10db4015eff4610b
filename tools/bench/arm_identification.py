"""Simulates logs of a whole arm with known servo settings, and counts how many `identify` recovers."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from perception.formats.joint_logs import JointLog, read_joint_logs
from perception.formats.robots import read_robot
from perception.robot.model.servo_file import ServoSettings
from perception.robot.sysid.fitting import fit_servos
from perception.robot.sysid.plant import Plant, Recording
from perception.robot.sysid.signals import write_signals

_NOISE = 0.001  # Radians.
_NOMINAL = {  # Near an STS3215 at LeRobot's firmware gain.
    "kp": 17.8,
    "torque_limit": 2.5,
    "damping": 0.6,
    "armature": 0.028,
    "friction": 0.05,
    "load_friction": 0.1,
    "stiction": 0.5,
    "delay": 0.02,
}


def simulate_logs(
    plant: Plant, signals: list[JointLog], truth: ServoSettings, rng: np.random.Generator
) -> list[JointLog]:
    settings = truth | {"kd": plant.stated_settings["kd"], "free_damping": truth["damping"]}
    recording = Recording(plant, signals)
    (trajectories,) = recording.replay({key: values[None] for key, values in settings.items()})
    logs = []
    for signal, trajectory in zip(signals, trajectories, strict=True):
        position = np.column_stack([np.interp(signal.time, recording.time, joint) for joint in trajectory.T])
        position[1:] += rng.normal(0, _NOISE, position[1:].shape)
        logs.append(JointLog(signal.name, signal.joints, signal.time, signal.command, position, signal.enabled))
    return logs


def table_row(robot: Path, seed: int) -> str:
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        write_signals(Path(folder), robot, rng)
        signals = read_joint_logs(Path(folder), to_play=True)
    plant = Plant(read_robot(robot)[1], signals[0].joints)
    truth = {key: value * rng.uniform(0.7, 1.3, len(plant.joints)) for key, value in _NOMINAL.items()}
    fit = fit_servos(Recording(plant, simulate_logs(plant, signals, truth, rng)), rng)

    errors = [np.abs(fit.settings[key] / truth[key] - 1) for key in truth]
    half_widths = [np.ptp(fit.intervals[key], axis=1) / 2 / truth[key] for key in truth]
    outside = []
    for key in truth:
        for joint, value, (low, high) in zip(plant.joints, truth[key], fit.intervals[key], strict=True):
            if not low <= value <= high:
                outside.append(f"{joint} {key}: {value:.4g}, not {low:.4g} to {high:.4g}")
    inside = f"{np.size(errors) - len(outside)} of {np.size(errors)}"
    return f"| {seed} | {inside} | {np.median(errors):.1%} | {np.median(half_widths):.1%} | {'; '.join(outside)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    print("| Seed | Values within their intervals | Median error | Median half-width | Outside |")
    print("|---|---|---|---|---|")
    for seed in options.seeds:
        print(table_row(options.robot, seed), flush=True)


if __name__ == "__main__":
    main()
