"""Reads and writes servo settings in a MuJoCo model. Those that MuJoCo has no field for are custom numerics."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from perception.geometry.chain import SLIDE_UNIT
from perception.robot.config import MAX_DELAY, SERVO_KEYS

ServoSettings = dict[str, np.ndarray]
"""The values of each of SERVO_KEYS: (J,) for J joints, or (N, J) for N environments. `ServoConfig` gives the units."""

_CUSTOM_NUMERIC_KEYS = ("load_friction", "stiction")
_GRAVITY_SAMPLES = 64  # Random poses over which the greatest gravity torque is taken.

# A servo that the robot's file does not describe is guessed from these.
_GUESSED_TORQUE_MARGIN = 3  # Its torque limit, in multiples of the greatest gravity torque.
_GUESSED_MIN_FORCE = 20.0  # Newtons: the least limit of a slide, and of a hinge at a lever arm of SLIDE_UNIT.
_GUESSED_SATURATION_ERROR = 0.1  # Radians of position error at which it reaches its torque limit.
_GUESSED_NO_LOAD_SPEED = 6.0  # In rad/s.
_GUESSED_TIME_CONSTANT = 0.01  # Seconds per radian of its fastest oscillation, so that physics steps of 5 ms suit it.
_GUESSED_DAMPING_RATIO = 0.7
_USUAL_TIMESTEP = 0.005  # Seconds.


def joint_units(model: mujoco.MjModel, joints: Sequence[str]) -> np.ndarray:
    """Factors (J,) that convert a setting in radians to each joint's unit: 1 for a hinge, SLIDE_UNIT for a slide."""
    is_slide = [model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_SLIDE for name in joints]
    return np.where(is_slide, SLIDE_UNIT, 1.0)


def read_servos(
    model: mujoco.MjModel, joints: Sequence[str], overrides: dict[str, dict[str, float]] | None = None
) -> tuple[ServoSettings, list[str]]:
    """Returns the settings (J,) of the servos at `joints`, and the names of the joints whose servo had to be guessed.

    `overrides` is as `WorkcellConfig.actuators`, and takes precedence over the model.
    """
    overrides = overrides or {}
    gravity_torques = _max_gravity_torques(model)
    servos = []
    guessed_joints = []
    for name, unit in zip(joints, joint_units(model, joints), strict=True):
        dof = model.joint(name).dofadr[0]
        servo = _settings_in_model(model, name) | overrides.get("all", {}) | overrides.get(name, {})
        if "kp" not in servo:
            guessed_joints.append(name)
        _fill_missing_settings(servo, unit, gravity_torques[dof], model.dof_M0[dof])
        servos.append(servo)
    settings = {key: np.array([servo[key] for servo in servos], float) for key in SERVO_KEYS}
    return settings, guessed_joints


def read_residuals(model: mujoco.MjModel, joints: Sequence[str]) -> dict[str, np.ndarray]:
    """The output weights (H,) of the residual network, by name, for those of `joints` that have one."""
    residuals = {}
    for name in joints:
        weights = _read_numeric(model, f"residual/{name}")
        if len(weights):
            residuals[name] = weights
    return residuals


def write_servos(
    spec: mujoco.MjSpec, joints: Sequence[str], settings: ServoSettings, residuals: dict[str, np.ndarray]
) -> None:
    """Gives each of `joints` one position actuator with these settings (J,), in place of any actuators that it has."""
    for index, name in enumerate(joints):
        servo = {key: float(settings[key][index]) for key in SERVO_KEYS}
        _write_actuator(_single_actuator(spec, name), servo, spec.option.timestep)
        _write_joint(spec.joint(name), servo)
        numerics = {f"{key}/{name}": [servo[key]] for key in _CUSTOM_NUMERIC_KEYS}
        numerics[f"residual/{name}"] = list(residuals.get(name, []))
        _replace_numerics(spec, numerics)


def _read_numeric(model: mujoco.MjModel, name: str) -> np.ndarray:
    """The values of a custom numeric, or an empty array if the model has none of that name."""
    if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_NUMERIC, name) < 0:
        return np.zeros(0)
    return model.numeric(name).data.copy()


def _actuators_of(model: mujoco.MjModel, joint: int) -> np.ndarray:
    drives_a_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    return np.flatnonzero(drives_a_joint & (model.actuator_trnid[:, 0] == joint))


def _settings_in_model(model: mujoco.MjModel, name: str) -> dict[str, float]:
    """What the model says of one joint's servo. It may lack `kp`, `kd` and `torque_limit`."""
    joint = model.joint(name)
    dof = joint.dofadr[0]
    servo = {
        "damping": model.dof_damping[dof],
        "armature": model.dof_armature[dof],
        "friction": model.dof_frictionloss[dof],
        "delay": 0.0,
    }
    for key in _CUSTOM_NUMERIC_KEYS:
        servo[key] = _read_numeric(model, f"{key}/{name}").sum()  # A missing numeric gives 0.

    torque_limits = []
    if model.jnt_actfrclimited[joint.id]:
        torque_limits.append(np.abs(model.jnt_actfrcrange[joint.id]).min())
    for actuator in _actuators_of(model, joint.id):
        gear = abs(model.actuator_gear[actuator, 0])
        bias = model.actuator_biasprm[actuator]
        bias_type = model.actuator_biastype[actuator]
        is_position_servo = bias_type == mujoco.mjtBias.mjBIAS_AFFINE and bias[1] < 0
        is_torque_motor = bias_type == mujoco.mjtBias.mjBIAS_NONE
        if model.actuator_forcelimited[actuator]:
            torque_limits.append(np.abs(model.actuator_forcerange[actuator]).min() * gear)
        if is_position_servo:
            servo["kp"] = -bias[1] * gear**2
            servo["kd"] = -bias[2] * gear**2
            servo["delay"] = model.actuator_delay[actuator]
        elif is_torque_motor and model.actuator_ctrllimited[actuator]:
            max_control = np.abs(model.actuator_ctrlrange[actuator]).min()
            torque_limits.append(max_control * model.actuator_gainprm[actuator, 0] * gear)
    if torque_limits and min(torque_limits) > 0:
        servo["torque_limit"] = min(torque_limits)
    return servo


def _max_gravity_torques(model: mujoco.MjModel) -> np.ndarray:
    """The greatest torque (nv,) that gravity puts on each degree of freedom, over random poses."""
    data = mujoco.MjData(model)
    rng = np.random.default_rng(0)
    hinge_indices = model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE]
    max_torques = np.zeros(model.nv)
    for _ in range(_GRAVITY_SAMPLES):
        data.qpos[hinge_indices] = rng.uniform(-np.pi, np.pi, len(hinge_indices))
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_fwdVelocity(model, data)
        max_torques = np.maximum(max_torques, np.abs(data.qfrc_bias))
    return max_torques


def _fill_missing_settings(servo: dict[str, float], unit: float, gravity_torque: float, inertia: float) -> None:
    """Completes `servo` in place with plausible values. A damping or an armature of 0 is taken to be unknown."""
    if "torque_limit" not in servo:
        min_torque = _GUESSED_MIN_FORCE * SLIDE_UNIT / unit
        servo["torque_limit"] = max(_GUESSED_TORQUE_MARGIN * gravity_torque, min_torque) + servo["friction"]

    kp_is_guessed = "kp" not in servo
    if kp_is_guessed:
        servo["kp"] = servo["torque_limit"] / (_GUESSED_SATURATION_ERROR * unit)
        if servo["damping"] == 0:
            servo["damping"] = servo["torque_limit"] / (_GUESSED_NO_LOAD_SPEED * unit)

    # With no rotor, a strong kd would throw a light link from one torque limit to the other at every physics step.
    would_chatter = servo.get("kd", 0) * _USUAL_TIMESTEP > 2 * inertia
    if servo["armature"] == 0 and ("kd" not in servo or would_chatter):
        servo["armature"] = servo["kp"] * _GUESSED_TIME_CONSTANT**2

    if "kd" not in servo:
        servo["kd"] = 0.0
        if kp_is_guessed:
            critical_damping = 2 * np.sqrt(servo["kp"] * (inertia + servo["armature"]))
            servo["kd"] = max(0.0, _GUESSED_DAMPING_RATIO * critical_damping - servo["damping"])


def _single_actuator(spec: mujoco.MjSpec, joint: str) -> mujoco.MjsActuator:
    """Leaves `joint` with exactly one actuator, and returns that. It is the joint's first if it has any."""
    actuators = [
        actuator
        for actuator in spec.actuators
        if actuator.trntype == mujoco.mjtTrn.mjTRN_JOINT and actuator.target == joint
    ]
    if not actuators:
        return spec.add_actuator(trntype=mujoco.mjtTrn.mjTRN_JOINT, target=joint)
    for surplus in actuators[1:]:
        spec.delete(surplus)
    return actuators[0]


def _write_actuator(actuator: mujoco.MjsActuator, servo: dict[str, float], timestep: float) -> None:
    if actuator.biastype != mujoco.mjtBias.mjBIAS_AFFINE:
        # Its control range is one of torques, which makes no sense for positions.
        actuator.ctrllimited = mujoco.mjtLimited.mjLIMITED_AUTO
        actuator.ctrlrange = (0, 0)
    actuator.gaintype = mujoco.mjtGain.mjGAIN_FIXED
    actuator.biastype = mujoco.mjtBias.mjBIAS_AFFINE
    actuator.gear[0] = 1
    actuator.gainprm[0] = servo["kp"]
    actuator.biasprm[:3] = (0, -servo["kp"], -servo["kd"])
    actuator.forcelimited = True
    actuator.forcerange = (-servo["torque_limit"], servo["torque_limit"])
    actuator.delay = servo["delay"]
    actuator.interp = 1  # Linear interpolation, so that a delay need not be a whole number of steps.
    actuator.nsample = math.ceil(MAX_DELAY / timestep) + 1


def _write_joint(joint: mujoco.MjsJoint, servo: dict[str, float]) -> None:
    joint.damping[0] = servo["damping"]
    joint.armature = servo["armature"]
    joint.frictionloss = servo["friction"]
    joint.actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE
    joint.actfrcrange = (0, 0)
    # MuJoCo's friction is soft by default, and a loaded joint would creep.
    joint.solref_friction = (0.01, 1)
    joint.solimp_friction[:2] = (0.99, 0.99)


def _replace_numerics(spec: mujoco.MjSpec, numerics: dict[str, list[float]]) -> None:
    """Writes custom numerics in place of any with the same names. Those that are empty or all zero are left out."""
    for numeric in list(spec.numerics):
        if numeric.name in numerics:
            spec.delete(numeric)
    for name, values in numerics.items():
        if any(values):
            spec.add_numeric(name=name, data=values, size=len(values))
