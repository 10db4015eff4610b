"""A servo's settings, as a MuJoCo model holds them. What MuJoCo has no field for is a custom numeric."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from perception.geometry.chain import SLIDE_UNIT
from perception.robot.config import MAX_DELAY, SERVO_KEYS

Settings = dict[str, np.ndarray]
"""(J,) or (N, J) for each of SERVO_KEYS."""
_NUMERICS = ("load_friction", "stiction")
_SATURATION, _FREE_SPEED, _FINGER_FORCE = 0.1, 6.0, 20.0  # rad, rad/s and N, of a guessed servo.
_GUESSED_PERIOD = 0.01  # Seconds a radian: a guessed servo rings no faster, so that 5 ms steps suit it.


def joint_units(model: Any, joints: Sequence[str]) -> np.ndarray:
    return np.array([SLIDE_UNIT if model.joint(it).type[0] == mujoco.mjtJoint.mjJNT_SLIDE else 1.0 for it in joints])


def _numeric(model: Any, name: str) -> np.ndarray:
    known = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_NUMERIC, name) >= 0
    return model.numeric(name).data.copy() if known else np.zeros(0)


def _actuators_of(model: Any, joint: int) -> np.ndarray:
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    return np.flatnonzero(on_joints & (model.actuator_trnid[:, 0] == joint))


def is_actuated(model: Any, joint: int) -> bool:
    return bool(len(_actuators_of(model, joint)))


def _stated(model: Any, name: str) -> dict[str, float]:
    joint = model.joint(name)
    values = {
        "damping": model.dof_damping[joint.dofadr[0]],
        "armature": model.dof_armature[joint.dofadr[0]],
        "friction": model.dof_frictionloss[joint.dofadr[0]],
        "delay": 0.0,
    } | {key: _numeric(model, f"{key}/{name}").sum() for key in _NUMERICS}
    limits = [np.abs(model.jnt_actfrcrange[joint.id]).min()] * bool(model.jnt_actfrclimited[joint.id])
    for index in _actuators_of(model, joint.id):
        gear, bias = abs(model.actuator_gear[index, 0]), model.actuator_biasprm[index]
        if model.actuator_forcelimited[index]:
            limits.append(np.abs(model.actuator_forcerange[index]).min() * gear)
        if model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE and bias[1] < 0:
            values |= {"kp": -bias[1] * gear**2, "kd": -bias[2] * gear**2}
            values["delay"] = model.actuator_delay[index]
        elif model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_NONE and model.actuator_ctrllimited[index]:
            limits.append(np.abs(model.actuator_ctrlrange[index]).min() * model.actuator_gainprm[index, 0] * gear)
    return values | ({"torque_limit": min(limits)} if limits and min(limits) > 0 else {})


def _heaviest_loads(model: Any) -> np.ndarray:
    """(nv,) of gravity, over many poses."""
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    hinges, loads = model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE], np.zeros(model.nv)
    for _ in range(64):
        data.qpos[hinges] = rng.uniform(-np.pi, np.pi, len(hinges))
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_fwdVelocity):
            stage(model, data)
        loads = np.maximum(loads, np.abs(data.qfrc_bias))
    return loads


def read_servos(
    model: Any, joints: Sequence[str], given: dict[str, dict[str, float]] | None = None
) -> tuple[Settings, list[str]]:
    """The settings, with `given` ones first, and the joints whose servo had to be guessed."""
    given, loads, rows, guessed = given or {}, _heaviest_loads(model), [], []
    for name, unit in zip(joints, joint_units(model, joints), strict=True):
        row, dof = _stated(model, name) | given.get("all", {}) | given.get(name, {}), model.joint(name).dofadr[0]
        row.setdefault("torque_limit", max(3 * loads[dof], _FINGER_FORCE * SLIDE_UNIT / unit))
        if "kp" not in row:
            guessed.append(name)
            row["kp"] = row["torque_limit"] / (_SATURATION * unit)
            row["damping"] = row["damping"] or row["torque_limit"] / (_FREE_SPEED * unit)
        if "kd" not in row:
            row["armature"] = row["armature"] or row["kp"] * _GUESSED_PERIOD**2
            critical = 2 * np.sqrt(row["kp"] * (model.dof_M0[dof] + row["armature"]))
            row["kd"] = max(0.0, 0.7 * critical - row["damping"]) * (name in guessed)
        rows.append(row)
    return {key: np.array([row[key] for row in rows], float) for key in SERVO_KEYS}, guessed


def read_residuals(model: Any, joints: Sequence[str]) -> dict[str, np.ndarray]:
    """The weights of each residual network that there is."""
    return {name: weights for name in joints if len(weights := _numeric(model, f"residual/{name}"))}


def write_servos(spec: Any, joints: Sequence[str], settings: Settings, residuals: dict[str, np.ndarray]) -> None:
    """Gives each joint one position actuator with these settings, in place of any that it has."""
    for at, name in enumerate(joints):
        value, joint = {key: float(settings[key][at]) for key in SERVO_KEYS}, spec.joint(name)
        own = [it for it in spec.actuators if it.trntype == mujoco.mjtTrn.mjTRN_JOINT and it.target == name]
        numerics = {f"{key}/{name}": [value[key]] for key in _NUMERICS}
        numerics[f"residual/{name}"] = list(residuals.get(name, []))
        for stale in own[1:] + [it for it in spec.numerics if it.name in numerics]:
            spec.delete(stale)
        actuator = own[0] if own else spec.add_actuator(trntype=mujoco.mjtTrn.mjTRN_JOINT, target=name)
        if actuator.biastype != mujoco.mjtBias.mjBIAS_AFFINE:  # Its range was one of torques.
            actuator.ctrllimited, actuator.ctrlrange = mujoco.mjtLimited.mjLIMITED_AUTO, (0, 0)
        actuator.gaintype, actuator.biastype = mujoco.mjtGain.mjGAIN_FIXED, mujoco.mjtBias.mjBIAS_AFFINE
        actuator.gear[0], actuator.gainprm[0] = 1, value["kp"]
        actuator.biasprm[:3] = 0, -value["kp"], -value["kd"]
        actuator.forcelimited, actuator.forcerange = True, (-value["torque_limit"], value["torque_limit"])
        actuator.delay, actuator.interp = value["delay"], 1  # Linear, so that a delay need not be whole steps.
        actuator.nsample = int(np.ceil(MAX_DELAY / spec.option.timestep)) + 1
        joint.damping[0], joint.armature, joint.frictionloss = value["damping"], value["armature"], value["friction"]
        joint.actfrclimited, joint.actfrcrange = mujoco.mjtLimited.mjLIMITED_FALSE, (0, 0)
        # MuJoCo's friction is soft by default, and a loaded joint would creep.
        joint.solref_friction, joint.solimp_friction[:2] = (0.01, 1), (0.99, 0.99)
        for key, data in numerics.items():
            if any(data):
                spec.add_numeric(name=key, data=data, size=len(data))
