"""From logs to a robot file, ranges to train with, a plot and the figures."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from matplotlib.figure import Figure

from perception.console import say
from perception.errors import require
from perception.formats.configs import write_yaml
from perception.formats.files import locked, set_aside
from perception.formats.images import write_figure
from perception.formats.joint_logs import UNNAMED, JointLog, read_joint_logs
from perception.formats.robots import read_robot, write_robot
from perception.robot.config import SERVO_KEYS
from perception.robot.model.loading import require_known
from perception.robot.model.servo_file import write_servos
from perception.robot.sysid.fitting import Fit, fit_residual, fit_servos
from perception.robot.sysid.plant import Plant, Recording, bench

_FITTED_SHARE = 0.7  # Of a log that is the only one.
_RESIDUAL_GAIN = 0.9  # The share of the held-out error that it must get below.
_FACTORS = {
    "kp": "kp",
    "strength": "torque_limit",
    "damping": "damping",
    "armature": "armature",
    "joint_friction": "friction",
}
_NARROWEST, _WIDEST = 0.1, 0.6  # Of a range, each way. A servo also changes with its heat and its supply.


def _split(plant: Plant, logs: list[JointLog], holdout: str | None) -> tuple[Recording, Recording]:
    """What is fitted, and what is held out."""
    names = [log.name for log in logs]
    name = names[-1] if holdout is None else holdout if holdout in names else Path(holdout).stem
    require(name in names, f"--holdout is {holdout}, and there is no such log. Choose among {', '.join(names)}.")
    if len(logs) == 1:
        require(holdout is None, f"{name} is the only log, so nothing would be left to fit. Leave --holdout out.")
        say(f"There is one log, so its last {1 - _FITTED_SHARE:.0%} is held out.")
        return Recording(plant, logs, (0, _FITTED_SHARE)), Recording(plant, logs, (_FITTED_SHARE, 1))
    return Recording(plant, [it for it in logs if it.name != name]), Recording(plant, [logs[names.index(name)]])


def _rmse(recording: Recording, positions: np.ndarray) -> float:
    return float(np.sqrt(np.square(recording.errors(positions)).mean()))


def ranges_around(fit: Fit) -> dict[str, list[float]]:
    """Each as wide as the interval of its least certain joint."""
    ranges = {}
    for name, key in _FACTORS.items():
        share = np.clip(
            (np.ptp(fit.intervals[key], axis=1) / 2 / fit.settings[key].clip(1e-12)).max(), _NARROWEST, _WIDEST
        )
        ranges[name] = [1 - share, 1 + share]
    seconds = np.clip(np.ptp(fit.intervals["delay"], axis=1).max() / 2, 0.005, 0.05)
    return {name: np.round(it, 4).tolist() for name, it in (ranges | {"action_delay": [-seconds, seconds]}).items()}


def _figure(shown: list[tuple[Recording, np.ndarray, str]]) -> Figure:
    logs = [(it, at, positions, note) for it, positions, note in shown for at in range(len(it.names))]
    joints = shown[0][0].plant.joints
    figure = Figure(figsize=(3.6 * len(logs), 0.6 + max(3, 1.7 * len(joints))), layout="constrained")
    grid = figure.subplots(len(joints), len(logs), sharex="col", squeeze=False)
    for column, (recording, at, positions, note) in zip(grid.T, logs, strict=True):
        scored = recording.scored[at]
        curves = {
            "command": (recording.command, "0.7"),
            "logged": (recording.position, "k"),
            "model": (positions, "C1"),
        }
        for joint, axes in enumerate(column):
            for label, (values, colour) in curves.items():
                axes.plot(recording.time[scored], values[at, scored, joint], colour, label=label, linewidth=1)
        column[0].set_title(f"{recording.names[at]}{note}", parse_math=False)
        column[-1].set_xlabel("seconds")
    for axes, name in zip(grid[:, 0], joints, strict=True):
        axes.set_ylabel(name, parse_math=False)
    grid[0, 0].legend(frameon=False)
    return figure


def _write_model(out: Path, spec: Any, robot: Path | None, plant: Plant, fit: Fit, residual: np.ndarray | None) -> None:
    joints, picks = plant.joints, list(range(len(plant.joints)))
    if robot and joints == [UNNAMED]:  # A servo from the bench goes in every hinge.
        joints = [it.name for it in spec.joints if it.type == mujoco.mjtJoint.mjJNT_HINGE and it.name]
        picks = [0] * len(joints)
    settings = {key: fit.settings[key][picks] for key in SERVO_KEYS}
    write_servos(spec, joints, settings, {} if residual is None else dict(zip(joints, residual[picks], strict=True)))
    write_robot(out / "robot.xml", spec, robot)
    alone = {"actuators": {"all": {key: float(f"{values[0]:.5g}") for key, values in settings.items()}}}
    workcell = {"robot": str((out / "robot.xml").resolve())} if robot else alone
    write_yaml(
        out / "policy.yaml", {"cell": workcell, "randomization": {"mode": "adaptive", "ranges": ranges_around(fit)}}
    )


def _plant(logs: list[JointLog], robot: Path | None, load: tuple[float, float] | None) -> tuple[Any, Plant]:
    """The spec that the fit is written to, and what the logs were recorded on."""
    joints, stand = logs[0].joints, bench(*load or (0, 0))
    spec, model = read_robot(robot, whole=True) if robot else (stand, None)
    if joints == [UNNAMED]:
        if not load:
            say("There is no --load-kg, so the joint is taken to carry nothing, and its torques have no scale.")
        return spec, Plant(stand.compile(), joints)
    require(robot, f"The logs name joints ({', '.join(joints)}). Give their arm's file with --robot.")
    assert robot and model
    require(not load, "The logs are of an arm, whose loads are in its file. Leave out --load-kg and --load-m.")
    require_known(joints, [model.joint(joint).name for joint in range(model.njnt)], f"The log {logs[0].name}", robot)
    return spec, Plant(model, joints)


def identify(
    source: Path, out: Path, holdout: str | None, robot: Path | None, load: tuple[float, float] | None, seed: int = 0
) -> dict[str, Any]:
    """`load` is the bench's, in kilograms and metres."""
    logs = read_joint_logs(source)
    spec, plant = _plant(logs, robot, load)
    fitted, held = _split(plant, logs, holdout)
    with locked(out):
        fit = fit_servos(fitted, np.random.default_rng(seed))
        settings, residual = {key: values[None] for key, values in fit.settings.items()}, None
        say("Trying a residual network.")
        weights = fit_residual(fitted, fit.settings)
        to_stored, helped = (_rmse(held, held.replay(settings, it)) for it in (None, weights[None]))
        if helped < _RESIDUAL_GAIN * to_stored:
            residual = weights
        replays = [it.replay(settings, None if residual is None else residual[None])[0] for it in (fitted, held)]
        for name in ("robot.xml", "policy.yaml", "fit.png"):
            set_aside(out / name)
        _write_model(out, spec, robot, plant, fit, residual)
        write_figure(out / "fit.png", _figure([(fitted, replays[0], ""), (held, replays[1], ", held out")]))
    return {
        "holdout": held.names[0],
        "holdout_rmse": _rmse(held, replays[1]),
        "holdout_rmse_without_residual": to_stored,
        "ideal_servo_rmse": _rmse(held, held.command),
        "fitted_rmse": _rmse(fitted, replays[0]),
        "residual": residual is not None,
        "joints": {
            joint: {
                key: {"value": float(fit.settings[key][at]), "interval_95": ends[at].tolist()}
                for key, ends in fit.intervals.items()
            }
            for at, joint in enumerate(plant.joints)
        },
        "warnings": fit.warnings,
        "ranges": ranges_around(fit),
    }
