"""Excitation signals: commands to play on the robot and log, which between them reveal each of a servo's settings."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import mujoco
import numpy as np

from perception.errors import UserError, require
from perception.formats.joint_logs import UNNAMED, write_joint_log
from perception.formats.robots import read_robot
from perception.geometry.poses import transform
from perception.robot.config import WorkcellConfig
from perception.robot.model.convex import corners
from perception.robot.model.roles import find_gripper_joint, joints_in_subtree
from perception.robot.model.skeleton import body_poses, home_qpos, joints_to, leader_joints, simple_joints
from perception.scene.robot import link_meshes

_DURATION = 8.0  # Seconds.
_RATE = 100  # Hz.
_INITIAL_REST = 0.3  # Seconds.
_FINAL_REST = 0.6  # Seconds, of the steps. The other signals fade out over the last second.
_NUM_LEVELS = 20  # Of the steps.
_LEVEL_DURATION = 0.55  # Seconds.
_SMALL_STEP_SCALE = 0.1
_MAX_AMPLITUDE = 0.8  # Radians.
_MAX_RANGE_FRACTION = 0.2  # The amplitude is also at most this fraction of a joint's range.
_AMPLITUDE_SCALES = 0.8 ** np.arange(12)  # Tried in turn, until the arm clears the table.
_TABLE_CLEARANCE = 0.02  # Metres.
_POSE_TRIES = 100
_CHECK_STRIDE = 4  # Every so many commands are checked against the table.

Signals = dict[str, np.ndarray]
"""(T, J) by the signal's name."""


def write_signals(folder: Path, robot: Path | None, rng: np.random.Generator) -> list[Path]:
    """Writes each signal as a CSV file of commands, and returns the files.

    Without a `robot`, they move one joint about zero. With one, they move all its joints about its home, and keep it
    above the plane of its base.
    """
    time = signal_times()
    # These are drawn even for a robot, as its signals for a given seed depend on the draws before them.
    single_joint_signals = unit_signals(1, rng)
    if robot:
        joint_names, commands = _arm_commands(robot, rng)
    else:
        joint_names = [UNNAMED]
        commands = {name: signal * _MAX_AMPLITUDE for name, signal in single_joint_signals.items()}

    paths = [folder / f"{name}.csv" for name in commands]
    for path in paths:
        require(not path.exists(), f"{path} exists, and may be a recording. Give an empty folder.")
    for path, command in zip(paths, commands.values(), strict=True):
        write_joint_log(path, joint_names, time, command=command)
    return paths


def signal_times() -> np.ndarray:
    """Returns the seconds (T,) at which every signal is sampled."""
    return np.arange(0, _DURATION + 1e-9, 1 / _RATE)


def unit_signals(num_joints: int, rng: np.random.Generator) -> Signals:
    """Returns steps, a chirp and ramps, within -1 to 1, that start and end at 0. No two joints move alike."""
    time = signal_times()
    clock_rates = rng.uniform(0.8, 1.0, num_joints)
    joint_time = (time - _INITIAL_REST).clip(0)[:, None] * clock_rates

    # Small steps reveal kp, large ones the torque limit, and any step the delay. They alternate in pairs.
    is_large = np.arange(_NUM_LEVELS) % 4 < 2
    levels = rng.uniform(-1, 1, (_NUM_LEVELS, num_joints)) * np.where(is_large, 1, _SMALL_STEP_SCALE)[:, None]
    levels[0] = 0
    level_indices = np.ceil(joint_time / _LEVEL_DURATION).astype(int)
    is_before_rest = time < _DURATION - _FINAL_REST
    steps = np.take_along_axis(levels, level_indices, axis=0) * is_before_rest[:, None]

    # A sine that speeds up reveals inertia and damping.
    chirp_cycles = 0.2 * joint_time + 0.22 * joint_time**2
    chirp = np.sin(2 * np.pi * chirp_cycles) / (1 + joint_time / 4)

    # A slow triangle wave reveals friction.
    ramp_cycles = 0.12 * joint_time + 0.02 * joint_time**2
    ramps = np.arcsin(np.sin(2 * np.pi * ramp_cycles)) * 2 / np.pi

    signs = rng.choice([-1, 1], num_joints)
    envelope = np.minimum(1, _DURATION - time)[:, None] * signs
    return {"steps": steps, "chirp": chirp * envelope, "ramps": ramps * envelope}


def _arm_commands(robot: Path, rng: np.random.Generator) -> tuple[list[str], Signals]:
    """Returns the names of the robot's driven joints, and the widest signals for them that clear the table."""
    _, model = read_robot(robot, whole=True)
    joints = _driven_joints(model, robot)
    require(joints, f"{robot} has no hinge or slide. Give the robot's MJCF or URDF file.")
    limits = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], (-np.pi, np.pi))
    low, high = limits.T
    home = home_qpos(model)
    usual_centre = limits.mean(axis=1) if home is None else home[model.jnt_qposadr[joints]]
    amplitudes = np.minimum(_MAX_AMPLITUDE, _MAX_RANGE_FRACTION * np.ptp(limits, axis=1))

    hulls = _moving_hulls(model, first_joint=joints[0])
    signals = unit_signals(len(joints), rng)
    centres = [usual_centre, _highest_pose(model, joints, hulls, limits, rng)]
    for centre, scale in itertools.product(centres, _AMPLITUDE_SCALES):
        commands = {name: (centre + signal * amplitudes * scale).clip(low, high) for name, signal in signals.items()}
        checked_commands = np.vstack(list(commands.values()))[::_CHECK_STRIDE]
        if _clears_table(model, joints, hulls, checked_commands):
            return [model.joint(joint).name for joint in joints], commands
    raise UserError(f"{robot} touches the table around its middle pose. Give it a keyframe `home` that is clear.")


def _driven_joints(model: mujoco.MjModel, robot: Path) -> list[int]:
    """All hinges and slides but those that follow another, and a gripper's passive ones."""
    joints = [joint for joint in simple_joints(model) if joint not in leader_joints(model)]
    gripper = find_gripper_joint(model, WorkcellConfig(), robot)
    if gripper not in joints[1:]:
        return joints
    palm = model.body_parentid[model.jnt_bodyid[gripper]]
    on_palm = joints_in_subtree(model, palm) - set(joints_to(model, palm))
    return [joint for joint in joints if joint == gripper or joint not in on_palm]


def _highest_pose(
    model: mujoco.MjModel,
    joints: Sequence[int],
    hulls: dict[int, np.ndarray],
    limits: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """A pose (J,) within a quarter turn of the middle of the `limits` (J, 2), in which the links are high."""
    spread = np.minimum(np.ptp(limits, axis=1) / 4, np.pi / 2)
    poses = limits.mean(axis=1) + spread * rng.uniform(-1, 1, (_POSE_TRIES, len(joints)))
    return max(poses, key=lambda pose: np.sum(_link_heights(model, joints, hulls, pose)))


def _moving_hulls(model: mujoco.MjModel, first_joint: int) -> dict[int, np.ndarray]:
    """Returns, by body id, the convex hull's vertices (N, 3) of each link beyond the one that the first joint turns."""
    first_body = model.jnt_bodyid[first_joint]
    hulls = {}
    for body, mesh in link_meshes(model).items():
        if model.body_weldid[body] > first_body:
            hulls[body] = corners(mesh.part.vertices)
    return hulls


def _clears_table(
    model: mujoco.MjModel, joints: Sequence[int], hulls: dict[int, np.ndarray], commands: np.ndarray
) -> bool:
    return all(
        min(_link_heights(model, joints, hulls, command), default=np.inf) >= _TABLE_CLEARANCE for command in commands
    )


def _link_heights(
    model: mujoco.MjModel, joints: Sequence[int], hulls: dict[int, np.ndarray], positions: np.ndarray
) -> list[float]:
    """The height of each hull's lowest point, with the joints at `positions` (J,)."""
    qpos = model.qpos0.copy()
    qpos[model.jnt_qposadr[joints]] = positions
    base_from_body = body_poses(model, qpos)
    return [transform(base_from_body[body], vertices)[:, 2].min() for body, vertices in hulls.items()]
