"""Differential inverse kinematics by damped least squares, with which the scripted experts steer the tool."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from perception.robot.envs.environment import Environment

_STEP_FRACTION = 0.45  # Of the remaining error, corrected in each step. More would oscillate when commands are late.
_DAMPING = 0.02  # Metres.
_ROTATION_WEIGHT = 0.05  # Metres of position error that count as much as one radian of rotation error.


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
    """
    arm = environment.workcell.arm
    servos = environment.servos
    num_joints = arm.num_arm_joints
    units = arm.units[:num_joints]
    action_scale = environment.task.action_scale(arm)[:num_joints]

    if rotation is None:
        rotation = np.zeros_like(translation)
        weights = np.repeat([1.0, 0.0], 3)
    else:
        weights = np.repeat([1.0, _ROTATION_WEIGHT], 3)
    jacobian = arm.chain.jacobian(environment.joints) * weights[:, None] * units
    error = np.hstack([translation, rotation]) * weights

    # Under load, a position servo settles short of its target by this much.
    sag = (servos.loads() / servos.settings["kp"])[:, :num_joints]
    if compensate_delay:
        tracking_error = environment.last_targets - environment.joints - servos.backlash_offset
        pending_motion = tracking_error[:, :num_joints] - sag
    else:
        pending_motion = np.zeros_like(sag)
    error -= (jacobian @ (pending_motion / units)[..., None])[..., 0]

    normal_matrix = jacobian.mT @ jacobian + _DAMPING**2 * np.eye(num_joints)
    joint_motion = np.linalg.solve(normal_matrix, jacobian.mT @ error[..., None])[..., 0]
    actions = _STEP_FRACTION * joint_motion * units / action_scale
    actions += pending_motion / action_scale
    # Scaling all joints together, unlike clipping each, keeps the direction of the motion.
    actions /= np.abs(actions).max(axis=1, keepdims=True).clip(min=1)
    return (actions + sag / action_scale).clip(-1, 1)
