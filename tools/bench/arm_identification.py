"""Hides known servo settings in simulated logs of a whole arm, and counts how many `identify` gets back."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from perception.formats.joint_logs import JointLog, read_joint_logs
from perception.formats.robots import read_robot
from perception.robot.sysid.fitting import fit_servos
from perception.robot.sysid.plant import Plant, Recording
from perception.robot.sysid.signals import write_signals

_NOISE = 0.001  # Radians.
# Near an STS3215 at LeRobot's gain.
_USUAL = {"kp": 17.8, "torque_limit": 2.5, "damping": 0.6, "armature": 0.028, "friction": 0.05}
_USUAL |= {"load_friction": 0.1, "stiction": 0.5, "delay": 0.02}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    print(
        "| Seed | Values within their intervals | Median error | Median half-width | Outside |\n|---|---|---|---|---|"
    )
    for seed in options.seeds:
        rng = np.random.default_rng(seed)
        with tempfile.TemporaryDirectory() as folder:
            write_signals(Path(folder), options.robot, rng)
            signals = read_joint_logs(Path(folder), to_play=True)
        plant, logs = Plant(read_robot(options.robot)[1], signals[0].joints), []
        true = {key: value * rng.uniform(0.7, 1.3, len(plant.joints)) for key, value in _USUAL.items()}
        settings = true | {"kd": plant.stated["kd"], "free_damping": true["damping"]}
        played = Recording(plant, signals)
        for it, exact in zip(signals, played.replay({key: it[None] for key, it in settings.items()})[0], strict=True):
            position = np.column_stack([np.interp(it.time, played.time, joint) for joint in exact.T])
            position[1:] += rng.normal(0, _NOISE, position[1:].shape)
            logs.append(JointLog(it.name, it.joints, it.time, it.command, position, it.enabled))
        fit = fit_servos(Recording(plant, logs), rng)
        errors = [np.abs(fit.settings[key] / true[key] - 1) for key in true]
        widths = [np.ptp(fit.intervals[key], axis=1) / 2 / true[key] for key in true]
        outside = [
            f"{joint} {key}: {value:.4g}, not {low:.4g} to {high:.4g}"
            for key in true
            for joint, value, (low, high) in zip(plant.joints, true[key], fit.intervals[key], strict=True)
            if not low <= value <= high
        ]
        inside = f"{np.size(errors) - len(outside)} of {np.size(errors)}"
        print(
            f"| {seed} | {inside} | {np.median(errors):.1%} | {np.median(widths):.1%} | {'; '.join(outside)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
