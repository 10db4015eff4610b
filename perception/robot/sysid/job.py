"""`sim2real identify`: from joint logs to a fitted robot file, randomization ranges to train with, and a plot."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

import mujoco
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.configs import write_yaml
from perception.formats.files import locked, set_aside
from perception.formats.images import write_figure
from perception.formats.joint_logs import UNNAMED, JointLog, read_joint_logs
from perception.formats.migrations import stored_key, stored_keys
from perception.formats.robots import read_robot, write_robot
from perception.robot.config import SERVO_KEYS
from perception.robot.model.roles import require_known
from perception.robot.model.servo_file import write_servos
from perception.robot.model.servo_presets import preset_overrides
from perception.robot.sim.dynamics import SERVO_MULTIPLIERS
from perception.robot.sysid.fitting import ServoFit, fit_residual, fit_servos
from perception.robot.sysid.plant import Plant, Recording, bench_spec
from perception.robot.sysid.plot import plot_replays

_FITTED_FRACTION = 0.7  # Of a log that is the only one. The rest of it is held out.
_MAX_RESIDUAL_ERROR_RATIO = 0.9  # The residual network is kept if it cuts the held-out error to less than this.
# The fitted settings that get a randomization range, in the order in which the ranges are written.
_RANDOMIZED_SETTINGS = ("kp", "torque_limit", "damping", "armature", "friction")
# A range is never very narrow, because a servo also changes with its temperature and its supply.
_MIN_RELATIVE_HALF_WIDTH = 0.1
_MAX_RELATIVE_HALF_WIDTH = 0.6
_MIN_DELAY_HALF_WIDTH = 0.005  # Seconds.
_MAX_DELAY_HALF_WIDTH = 0.05  # Seconds.


class FittedValue(TypedDict):
    """One servo setting of one joint."""

    value: float
    interval_95: list[float]
    """The low and the high end."""


class IdentificationResult(TypedDict):
    """What `identify --json` writes. The errors are root mean squares of open-loop joint positions, in radians.

    Servo settings and ranges have their stored spelling here, so `kp` is `gain`. The warnings are text, and say `kp`.
    """

    holdout: str
    """The name of the log that was held out."""
    holdout_rmse: float
    holdout_rmse_without_residual: float
    ideal_servo_rmse: float
    """On the held-out log, of a servo that is always at its command."""
    fitted_rmse: float
    residual: bool
    """Whether the residual network helped enough to be kept."""
    joints: dict[str, dict[str, FittedValue]]
    """By joint name, and then by servo setting."""
    warnings: list[str]
    ranges: dict[str, list[float]]
    """The low and high end of each domain randomization range, as written to policy.yaml."""
    joint_offsets: NotRequired[dict[str, FittedValue]]
    """Of a LeRobot dataset, as is the next: what to add to each joint's readings. It is 0 where the fit cannot tell."""
    stops: NotRequired[dict[str, list[float | None]]]
    """The lowest and the highest reading of each joint, where commands were seen to go beyond it."""


def identify(
    source: Path, out: Path, holdout: str | None, robot: Path | None, load: tuple[float, float] | None, seed: int = 0
) -> IdentificationResult:
    """Fits servos to the joint logs in `source`, and writes robot.xml, two configs and fit.png to `out`.

    `holdout` names the log that is scored and not fitted, by default the last. Logs of an arm need its `robot` file.
    For one servo on a test bench, `load` is the mass that it carries and that mass's radius, in kilograms and metres.
    """
    logs = read_joint_logs(source)
    spec, plant = _load_plant(logs, robot, load)
    training, held_out = _split_logs(plant, logs, holdout)
    with locked(out):
        fit = fit_servos(training, np.random.default_rng(seed))

        say("Trying a residual network.")
        weights = fit_residual(training, fit.settings)
        rmse_without_residual = _rmse(held_out, _replay(held_out, fit, None))
        rmse_with_residual = _rmse(held_out, _replay(held_out, fit, weights))
        residual = weights if rmse_with_residual < _MAX_RESIDUAL_ERROR_RATIO * rmse_without_residual else None
        return write_results(out, spec, robot, fit, residual, training, held_out)


def write_results(
    out: Path,
    spec: mujoco.MjSpec,
    robot: Path | None,
    fit: ServoFit,
    residual: np.ndarray | None,
    training: Recording,
    held_out: Recording,
    max_half_width: float = _MAX_RELATIVE_HALF_WIDTH,
) -> IdentificationResult:
    """Writes the fit into `spec`, and that and the other files to `out`. `max_half_width` bounds the ranges."""
    plant = training.plant
    training_positions = _replay(training, fit, residual)
    held_out_positions = _replay(held_out, fit, residual)
    rmse_without_residual = _rmse(held_out, held_out_positions if residual is None else _replay(held_out, fit, None))
    ranges = _randomization_ranges(fit, max_half_width)
    for name in ("robot.xml", "policy.yaml", "run.yaml", "fit.png"):
        set_aside(out / name)
    _write_robot_file(out / "robot.xml", spec, robot, plant, fit, residual)
    _write_policy_config(out, robot, fit, ranges)
    write_figure(out / "fit.png", plot_replays(training, training_positions, held_out, held_out_positions))
    return {
        "holdout": held_out.names[0],
        "holdout_rmse": _rmse(held_out, held_out_positions),
        "holdout_rmse_without_residual": rmse_without_residual,
        "ideal_servo_rmse": _rmse(held_out, held_out.command),
        "fitted_rmse": _rmse(training, training_positions),
        "residual": residual is not None,
        "joints": {joint: _fitted_values(fit, index) for index, joint in enumerate(plant.joints)},
        "warnings": fit.warnings,
        "ranges": stored_keys(ranges, "ranges"),
    }


def _load_plant(
    logs: list[JointLog], robot: Path | None, load: tuple[float, float] | None
) -> tuple[mujoco.MjSpec, Plant]:
    """Returns the spec into which the fit is written, and the plant on which the logs were recorded."""
    joints = logs[0].joints
    if joints == [UNNAMED]:
        load_kg, load_m = load or (0, 0)
        bench = bench_spec(load_kg, load_m)
        spec = read_robot(robot, whole=True)[0] if robot else bench
        if not load:
            say("There is no --load-kg, so the joint is taken to carry nothing, and its torques have no scale.")
        return spec, Plant(bench.compile(), joints)

    require(robot, f"The logs name joints ({', '.join(joints)}). Give their arm's file with --robot.")
    assert robot
    spec, model = read_robot(robot, whole=True)
    require(not load, "The logs are of an arm, whose loads are in its file. Leave out --load-kg and --load-m.")
    known_joints = [model.joint(joint).name for joint in range(model.njnt)]
    require_known(joints, known_joints, f"The log {logs[0].name}", robot)
    # The fit keeps the stated kd, which is as wrong as the kp beside it where that is implausible.
    return spec, Plant(model, joints, preset_overrides(model, joints, "auto", robot))


def _split_logs(plant: Plant, logs: list[JointLog], holdout: str | None) -> tuple[Recording, Recording]:
    """Returns the recording that is fitted, and the one that is held out."""
    names = [log.name for log in logs]
    if holdout is None:
        name = names[-1]
    elif holdout in names:
        name = holdout
    else:
        name = Path(holdout).stem
    require(name in names, f"--holdout is {holdout}, and there is no such log. Choose among {', '.join(names)}.")

    if len(logs) == 1:
        require(holdout is None, f"{name} is the only log, so nothing would be left to fit. Leave --holdout out.")
        say(f"There is one log, so its last {1 - _FITTED_FRACTION:.0%} is held out.")
        return Recording(plant, logs, (0, _FITTED_FRACTION)), Recording(plant, logs, (_FITTED_FRACTION, 1))
    training_logs = [log for log in logs if log.name != name]
    held_out_log = logs[names.index(name)]
    return Recording(plant, training_logs), Recording(plant, [held_out_log])


def _replay(recording: Recording, fit: ServoFit, residual: np.ndarray | None) -> np.ndarray:
    """Returns the joint positions (L, T, J) that the fit predicts, with the residual weights (J, H) if given."""
    settings = {key: values[None] for key, values in fit.settings.items()}
    residuals = None if residual is None else residual[None]
    return recording.replay(settings, residuals)[0]


def _rmse(recording: Recording, positions: np.ndarray) -> float:
    return float(np.sqrt(np.square(recording.errors(positions)).mean()))


def _fitted_values(fit: ServoFit, joint_index: int) -> dict[str, FittedValue]:
    values = {}
    for key, intervals in fit.intervals.items():
        value = float(fit.settings[key][joint_index])
        values[stored_key(key, "servo")] = FittedValue(value=value, interval_95=intervals[joint_index].tolist())
    return values


def _randomization_ranges(fit: ServoFit, max_half_width: float) -> dict[str, list[float]]:
    """Returns ranges about the fit, each as wide as the confidence interval of its least certain joint."""
    ranges = {}
    for key in _RANDOMIZED_SETTINGS:
        relative_half_widths = np.ptp(fit.intervals[key], axis=1) / 2 / fit.settings[key].clip(1e-12)
        half_width = np.clip(relative_half_widths.max(), _MIN_RELATIVE_HALF_WIDTH, max_half_width)
        ranges[SERVO_MULTIPLIERS[key]] = [1 - half_width, 1 + half_width]

    widest_delay_interval = np.ptp(fit.intervals["delay"], axis=1).max()
    seconds = np.clip(widest_delay_interval / 2, _MIN_DELAY_HALF_WIDTH, _MAX_DELAY_HALF_WIDTH)
    ranges["action_delay"] = [-seconds, seconds]
    return {name: np.round(ends, 4).tolist() for name, ends in ranges.items()}


def _write_robot_file(
    path: Path, spec: mujoco.MjSpec, robot: Path | None, plant: Plant, fit: ServoFit, residual: np.ndarray | None
) -> None:
    if robot and plant.joints == [UNNAMED]:
        # The one servo that was on the bench goes into every hinge of the robot.
        joints = [joint.name for joint in spec.joints if joint.type == mujoco.mjtJoint.mjJNT_HINGE and joint.name]
        fitted_indices = [0] * len(joints)
    else:
        joints = plant.joints
        fitted_indices = list(range(len(joints)))

    settings = {key: fit.settings[key][fitted_indices] for key in SERVO_KEYS}
    residuals = {} if residual is None else dict(zip(joints, residual[fitted_indices], strict=True))
    write_servos(spec, joints, settings, residuals)
    write_robot(path, spec, robot)


def _write_policy_config(out: Path, robot: Path | None, fit: ServoFit, ranges: dict[str, list[float]]) -> None:
    """Writes the configs that train a policy on the fitted robot, or on the built-in arm with the fitted servo."""
    workcell: dict[str, Any]
    if robot:
        workcell = {"robot": str((out / "robot.xml").resolve())}
    else:
        servo = {key: float(f"{fit.settings[key][0]:.5g}") for key in SERVO_KEYS}
        workcell = {"actuators": {"all": servo}}
    config = {"workcell": workcell, "randomization": {"mode": "adaptive", "ranges": ranges}}
    write_yaml(out / "policy.yaml", stored_keys(config, "policy"))
    write_yaml(out / "run.yaml", {"policy": stored_keys(config, "policy")})
