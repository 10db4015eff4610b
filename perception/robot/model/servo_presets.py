"""Measured settings of known servos, which replace a robot file's, and a check of the gains that a file states."""

from collections.abc import Sequence
from pathlib import Path

import mujoco
import numpy as np

from perception.console import say
from perception.robot.config import WorkcellConfig
from perception.robot.model.servo_file import ServoSettings, joint_units, read_servos

SERVO_PRESETS = {
    "sts3215_7v4": {"kp": 8.9, "kd": 0.0, "torque_limit": 3.25, "damping": 0.61, "armature": 0.028, "friction": 0.052},
    "sts3215_12v": {"kp": 18.2, "kd": 0.0, "torque_limit": 6.4, "damping": 1.26, "armature": 0.028, "friction": 0.2},
}
"""Feetech's STS3215 at the firmware gain of 16 that LeRobot writes. docs/reference/dynamics.md derives the values."""

# The position error at which a servo reaches its torque limit, in radians. Industrial arms have 0.006 or more.
_MIN_SATURATION_ERROR = 0.005
_MAX_SATURATION_ERROR = 2.0


def choose_servos(model: mujoco.MjModel, joints: Sequence[str], config: WorkcellConfig, path: Path) -> ServoSettings:
    """The settings (J,) of `joints`: those of `config.actuators`, or else of the preset, or else of the file."""
    presets = preset_overrides(model, joints, config.servo, path)
    for_all = config.actuators.get("all", {})
    overrides = {name: presets.get(name, {}) | for_all | config.actuators.get(name, {}) for name in joints}
    settings, guessed = read_servos(model, joints, overrides)
    if guessed:
        say(f"{path} has no servo for {', '.join(guessed)}. They are guessed: `sim2real identify` measures them.")
    if implausible := _implausible_gains(model, joints, settings):
        say(
            f"The gains for {path} are implausible: {_describe_gains(implausible)}. A policy trained on them may fail "
            "on the real arm. Measure the servos with `sim2real identify`, or set workcell.servo or workcell.actuators."
        )
    return settings


def preset_overrides(
    model: mujoco.MjModel, joints: Sequence[str], servo: str, path: Path
) -> dict[str, dict[str, float]]:
    """The measured settings, by joint, that `WorkcellConfig.servo` puts in place of the file's."""
    hinges = [name for name, unit in zip(joints, joint_units(model, joints), strict=True) if unit == 1]
    if servo in SERVO_PRESETS:
        return dict.fromkeys(hinges, SERVO_PRESETS[servo])
    has_sts3215 = any("sts3215" in model.mesh(mesh).name.lower() for mesh in range(model.nmesh))
    if servo == "file" or not has_sts3215:
        return {}

    settings, guessed = read_servos(model, joints)
    implausible = _implausible_gains(model, joints, settings)
    replaced = [name for name in hinges if name in guessed or name in implausible]
    if replaced:
        fault = f"implausible gains ({_describe_gains(implausible)})" if implausible else "no gains"
        say(
            f"{path} has {fault}, so measured ones of the 7.4 V STS3215 are used. "
            "For 12 V servos, set workcell.servo to sts3215_12v."
        )
    return dict.fromkeys(replaced, SERVO_PRESETS["sts3215_7v4"])


def _implausible_gains(model: mujoco.MjModel, joints: Sequence[str], settings: ServoSettings) -> dict[str, float]:
    """The `kp` of each hinge that is far too stiff or too soft for its torque limit, by name."""
    saturation_errors = settings["torque_limit"] / settings["kp"]
    is_implausible = (saturation_errors < _MIN_SATURATION_ERROR) | (saturation_errors > _MAX_SATURATION_ERROR)
    is_hinge = joint_units(model, joints) == 1
    return {joints[index]: float(settings["kp"][index]) for index in np.flatnonzero(is_implausible & is_hinge).tolist()}


def _describe_gains(gains: dict[str, float]) -> str:
    first, *others = gains
    more = f", and {len(others)} more" if others else ""
    return f"{gains[first]:.4g} N m/rad at {first}{more}"
