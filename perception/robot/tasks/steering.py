"""Differential inverse kinematics by damped least squares, with which the scripted experts steer the tool."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from perception.robot.envs.environment import Environment

_STEP_FRACTION = 0.45  # Of the remaining error, corrected in each step. More would oscillate when commands are late.
_DAMPING = 0.02  # Metres.
_ROTATION_WEIGHT = 0.05  # Metres of position error that count as much as one radian of rotation error.
_OPENING_FRACTION = 0.6  # Of the gripper's distance from its open position, corrected in each step.
_USUAL_LAG = 0.07  # Seconds: the time constant of the servos that these numbers suit.


def servo_slowness(environment: "Environment") -> float:
    """The factor, at least 1, by which the arm's servos need their targets further ahead to move as fast as usual."""
    arm = environment.workcell.arm
    lags = (arm.servos["kd"] + arm.servos["damping"]) / arm.servos["kp"]
    return max(1.0, float(np.median(lags[: arm.num_arm_joints])) / _USUAL_LAG)


def steer_tool(
    environment: "Environment", translation: np.ndarray, rotation: np.ndarray | None, compensate_delay: bool
) -> np.ndarray:
    """Returns actions (N, A), between -1 and 1, for the A joints of the arm. The gripper is not among them.

    Args:
        environment: Its true joint positions and loads are read.
        translation: (N, 3) by which the tool should move, in metres in the base frame.
        rotation: (N, 3) rotation vectors by which it should rotate, in the base frame. None leaves it free to rotate.
        compensate_delay: Steer from where the last command will leave the arm, as a Smith predictor does. The arm then
            does not oscillate however late the commands are, but only an actor with memory can imitate that.
            Integrated actions always do this, since the actor is then told its last targets.
    """
    arm = environment.workcell.arm
    servos = environment.servos
    num_joints = arm.num_arm_joints
    action_scale = environment.task.action_scale(arm)[:num_joints]

    if environment.task.actions == "integrated":
        pending_motion = servos.remaining_motion()[:, :num_joints]
        return _within_one(_joint_steps(environment, translation, rotation, pending_motion) / action_scale)

    # Under load, a position servo settles short of its target by this much.
    sag = (servos.loads() / servos.settings["kp"])[:, :num_joints]
    if compensate_delay:
        tracking_error = environment.last_targets - environment.joints - servos.backlash_offset
        pending_motion = tracking_error[:, :num_joints] - sag
        steps = _joint_steps(environment, translation, rotation, pending_motion) + pending_motion
    else:
        gain = min(servo_slowness(environment), 1 / _STEP_FRACTION)
        steps = gain * _joint_steps(environment, translation, rotation, np.zeros_like(sag))
    return (_within_one(steps / action_scale) + sag / action_scale).clip(-1, 1)


def steer_gripper(environment: "Environment", closing: np.ndarray) -> np.ndarray:
    """Actions (N,) that squeeze fully where `closing` (N,), and elsewhere open the jaws to their home position."""
    workcell = environment.workcell
    jaws = workcell.arm.jaws
    assert jaws is not None
    step_origins = environment.last_targets if environment.task.actions == "integrated" else environment.joints
    to_open = workcell.home[-1] - step_origins[:, -1]
    opening_actions = _OPENING_FRACTION * to_open / environment.task.action_scale(workcell.arm)[-1]
    return np.where(closing, jaws.closing_direction, opening_actions).clip(-1, 1)


def _joint_steps(
    environment: "Environment", translation: np.ndarray, rotation: np.ndarray | None, pending_motion: np.ndarray
) -> np.ndarray:
    """Steps (N, A) that correct a fraction of the error which is left after the joints' `pending_motion` (N, A)."""
    arm = environment.workcell.arm
    units = arm.units[: arm.num_arm_joints]
    if rotation is None:
        rotation = np.zeros_like(translation)
        weights = np.repeat([1.0, 0.0], 3)
    else:
        weights = np.repeat([1.0, _ROTATION_WEIGHT], 3)
    jacobian = arm.chain.jacobian(environment.joints) * weights[:, None] * units
    error = np.hstack([translation, rotation]) * weights
    error -= (jacobian @ (pending_motion / units)[..., None])[..., 0]

    normal_matrix = jacobian.mT @ jacobian + _DAMPING**2 * np.eye(arm.num_arm_joints)
    joint_motion = np.linalg.solve(normal_matrix, jacobian.mT @ error[..., None])[..., 0]
    return _STEP_FRACTION * joint_motion * units


def _within_one(actions: np.ndarray) -> np.ndarray:
    """Scales all joints of `actions` (N, A) together. Unlike clipping each, that keeps the direction of the motion."""
    return actions / np.abs(actions).max(axis=1, keepdims=True).clip(min=1)
