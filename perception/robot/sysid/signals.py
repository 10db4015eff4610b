"""Commands to play on the robot and record, which between them show each of a servo's parameters."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from perception.errors import UserError, require
from perception.formats.joint_logs import UNNAMED, write_joint_log
from perception.formats.robots import read_robot
from perception.geometry.poses import transform
from perception.robot.model.convex import corners
from perception.robot.model.skeleton import posed, simple_joints
from perception.scene.robot import link_meshes

_SECONDS, _HZ, _REST = 8.0, 100, 0.3
_WIDEST, _RANGE_SHARE = 0.8, 0.2  # Radians each way; and of a joint's range.
_HEADROOM = 0.02  # Metres.


def shapes(joints: int, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Times (T,), and signals (T, J) within -1 to 1 that start and end at 0. No two joints move alike."""
    time = np.arange(0, _SECONDS + 1e-9, 1 / _HZ)
    moving = (time - _REST).clip(0)[:, None] * rng.uniform(0.8, 1.0, joints)
    # Small steps show the gain, large ones the torque limit, and any step the delay.
    levels = rng.uniform(-1, 1, (20, joints)) * np.where(np.arange(20) % 4 < 2, 1, 0.1)[:, None]
    levels[0] = 0
    steps = np.take_along_axis(levels, np.ceil(moving / 0.55).astype(int), axis=0) * (time < _SECONDS - 0.6)[:, None]
    fade = np.minimum(1, _SECONDS - time)[:, None] * rng.choice([-1, 1], joints)
    chirp = np.sin(2 * np.pi * (0.2 * moving + 0.22 * moving**2)) / (1 + moving / 4)  # Inertia and damping.
    ramps = np.arcsin(np.sin(2 * np.pi * (0.12 * moving + 0.02 * moving**2))) * 2 / np.pi  # Friction.
    return time, {"steps": steps, "chirp": chirp * fade, "ramps": ramps * fade}


def _clears_the_table(model: Any, joints: Sequence[int], hulls: dict[int, np.ndarray], commands: np.ndarray) -> bool:
    qpos = model.qpos0.copy()
    for command in commands:
        qpos[model.jnt_qposadr[joints]] = command
        poses = posed(model, qpos)
        if any(transform(poses[body], points)[:, 2].min() < _HEADROOM for body, points in hulls.items()):
            return False
    return True


def _for_arm(robot: Path, rng: np.random.Generator) -> tuple[list[str], np.ndarray, dict[str, np.ndarray]]:
    model = read_robot(robot, whole=True)[1]
    followers = model.eq_obj1id[model.eq_type == mujoco.mjtEq.mjEQ_JOINT]
    joints = [joint for joint in simple_joints(model) if joint not in followers]
    require(joints, f"{robot} has no hinge or slide. Give the robot's MJCF or URDF file.")
    limits = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], (-np.pi, np.pi))
    has_home = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home") >= 0
    middle = model.key("home").qpos[model.jnt_qposadr[joints]] if has_home else limits.mean(axis=1)
    links = {
        body: link for body, link in link_meshes(model).items() if model.body_weldid[body] > model.jnt_bodyid[joints[0]]
    }
    hulls = {body: corners(link.part.vertices) for body, link in links.items()}
    (time, signals), widest = shapes(len(joints), rng), np.minimum(_WIDEST, _RANGE_SHARE * np.ptp(limits, axis=1))
    for scale in 0.8 ** np.arange(12):
        commands = {name: (middle + it * widest * scale).clip(*limits.T) for name, it in signals.items()}
        if _clears_the_table(model, joints, hulls, np.vstack(list(commands.values()))[::4]):
            return [model.joint(joint).name for joint in joints], time, commands
    raise UserError(f"{robot} touches the table around its middle pose. Give it a keyframe `home` that is clear.")


def write_signals(folder: Path, robot: Path | None, rng: np.random.Generator) -> list[Path]:
    """For one joint about zero, or for all of a robot's about its home, staying above the plane of its base."""
    time, signals = shapes(1, rng)
    names, commands = [UNNAMED], {name: signal * _WIDEST for name, signal in signals.items()}
    if robot:
        names, time, commands = _for_arm(robot, rng)
    paths = [folder / f"{name}.csv" for name in commands]
    for path in paths:
        require(not path.exists(), f"{path} exists, and may be a recording. Give an empty folder.")
    for path, command in zip(paths, commands.values(), strict=True):
        write_joint_log(path, names, time, command=command)
    return paths
