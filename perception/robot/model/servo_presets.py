"""Measured settings of known servos, which replace a robot file's, and a check of the gains that a file states."""

import re
from collections.abc import Sequence
from pathlib import Path

import mujoco
import numpy as np

from perception.console import say
from perception.robot.config import WorkcellConfig
from perception.robot.model.servo_file import ServoSettings, joint_units, read_servos

_STS3215_NAME = re.compile("sts3215", re.IGNORECASE)
_MIN_SATURATION_ERROR = 0.005  # Radians of error at which a servo gives its full torque. It is 3 counts of 12 bits.

SERVO_PRESETS = {
    "sts3215_7v4": {"kp": 8.9, "kd": 0.0, "torque_limit": 3.25, "damping": 0.61, "armature": 0.028, "friction": 0.052},
}


def choose_servos(model: mujoco.MjModel, joints: Sequence[str], config: WorkcellConfig, path: Path) -> ServoSettings:
    """The settings (J,) of `joints`: those of `config.actuators`, or else of the preset, or else of the file."""
    preset = _choose_preset(model, joints, config, path)
    overrides = config.actuators | {"all": SERVO_PRESETS.get(preset, {}) | config.actuators.get("all", {})}
    settings, guessed = read_servos(model, joints, overrides)
    if guessed:
        say(f"{path} has no servo for {', '.join(guessed)}. They are guessed: `sim2real identify` measures them.")
    return settings


def _choose_preset(model: mujoco.MjModel, joints: Sequence[str], config: WorkcellConfig, path: Path) -> str:
    if config.servo != "auto":
        return config.servo
    settings, guessed = read_servos(model, joints)
    is_too_stiff = settings["torque_limit"] / settings["kp"] < _MIN_SATURATION_ERROR * joint_units(model, joints)
    has_sts3215 = any(_STS3215_NAME.search(model.mesh(mesh).name) for mesh in range(model.nmesh))
    if has_sts3215 and (guessed or np.any(is_too_stiff)):
        return "sts3215_7v4"
    return "file"
