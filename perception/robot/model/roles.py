"""Recognizes the parts of a robot's model: its gripper's joint, its tool, and the joints that move that tool.

Joints and bodies are given by their ids in the model.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from perception.errors import require
from perception.robot.config import WorkcellConfig
from perception.robot.model.skeleton import bodies_to, joint_name, joints_to, leader_joints, simple_joints

_FINGER_JOINT_NAME = re.compile("grip|finger|jaw|claw|knuckle|driver", re.IGNORECASE)
_TOOL_SITE_NAME = re.compile(r"tool|tcp|pinch|grip|grasp|attach|end_?eff|(^|_)eef?(_|$)", re.IGNORECASE)
_TOOL_LINK_NAME = re.compile(r"tool|tcp|grip.*frame|end_?eff|(^|_)eef?(_|$)", re.IGNORECASE)


class BodyPoint(NamedTuple):
    body: int
    position: np.ndarray
    """(3,) in the body's frame."""


def require_known(names: Iterable[str], known: Iterable[str], key: str, path: Path) -> None:
    """Refuses any of `names`, given under the config's `key`, that is not among those `known` in the file `path`."""
    choices = [name for name in known if name]
    for name in names:
        require(name in choices, f"{key} names {name}, which {path} lacks. Choose among {', '.join(choices)}.")


def find_gripper_joint(model: mujoco.MjModel, config: WorkcellConfig, path: Path) -> int | None:
    """The configured joint, or else the one that drives the fingers.

    Fingers are known by their joints' names, or as coupled joints on two branches at the end of the tree. Of their
    joints, the best has a range, is actuated, leads others, and follows none.
    """
    joints_by_name = {joint_name(model, joint): joint for joint in simple_joints(model)}
    if config.gripper:
        require_known([config.gripper], joints_by_name, "workcell.gripper", path)
        return joints_by_name[config.gripper]

    leaders = leader_joints(model)
    candidates = {joint for name, joint in joints_by_name.items() if _FINGER_JOINT_NAME.search(name)}
    candidates |= {leaders[joint] for joint in candidates if joint in leaders}
    if not candidates:
        candidates = {leader for follower, leader in leaders.items() if _are_fingers(model, leader, follower)}
    actuated = _actuated_joints(model)

    def faults(joint: int) -> tuple[bool, ...]:
        return not model.jnt_limited[joint], joint not in actuated, joint not in leaders.values(), joint in leaders

    return min(sorted(candidates), key=faults, default=None)


def find_tool_point(model: mujoco.MjModel, config: WorkcellConfig, path: Path) -> BodyPoint | None:
    """The configured site or link, or else the one furthest along the arm of those that are named like a tool."""
    sites = {
        model.site(site).name: BodyPoint(model.site_bodyid[site], model.site_pos[site]) for site in range(model.nsite)
    }
    links = {model.body(body).name: BodyPoint(body, np.zeros(3)) for body in range(1, model.nbody)}
    if config.tool:
        points = links | sites
        require_known([config.tool], points, "workcell.tool", path)
        return points[config.tool]
    # An attached gripper's names have a prefix, which says nothing of the site or the link itself.
    candidates = [point for name, point in sites.items() if _TOOL_SITE_NAME.search(name.rpartition("/")[2])]
    if not candidates:
        candidates = [point for name, point in links.items() if _TOOL_LINK_NAME.search(name.rpartition("/")[2])]
    return max(candidates, key=lambda point: len(bodies_to(model, point.body)), default=None)


def find_arm_joints(model: mujoco.MjModel, tool_point: BodyPoint | None, gripper: int | None, path: Path) -> list[int]:
    """The joints that lead to the tool, or else to the gripper, or else along the longest branch of the model."""
    if tool_point is not None:
        end_bodies = [tool_point.body]
    elif gripper is not None:
        end_bodies = [model.jnt_bodyid[gripper]]
    else:
        end_bodies = list(range(model.nbody))

    branches = [joints_to(model, body) for body in end_bodies]
    joints = max(branches, key=len)
    if gripper is not None:
        # The gripper's joint, and those after it, move fingers.
        joints = [joint for joint in joints if joint < gripper]
    require(joints, f"No joint of {path} moves its tool. Set workcell.tool to the site or link at the arm's end.")
    return joints


def joints_in_subtree(model: mujoco.MjModel, root: int) -> set[int]:
    """The hinges and slides of the body `root` and of all the bodies that it carries."""
    return {joint for joint in simple_joints(model) if root in bodies_to(model, model.jnt_bodyid[joint])}


def _are_fingers(model: mujoco.MjModel, leader: int, follower: int) -> bool:
    """Whether two coupled joints are on different branches, and carry no joint that moves by itself."""
    carried = [joints_in_subtree(model, model.jnt_bodyid[joint]) for joint in (leader, follower)]
    independent = set.union(*carried) - leader_joints(model).keys()
    return carried[0].isdisjoint(carried[1]) and independent == {leader}


def _actuated_joints(model: mujoco.MjModel) -> set[int]:
    """Those with an actuator of their own, and those in an actuated tendon, which is how MJCF shares a motor."""
    targets = model.actuator_trnid[:, 0]
    joints = set(targets[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT].tolist())
    for tendon in targets[model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON]:
        wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
        joints.update(model.wrap_objid[wraps[model.wrap_type[wraps] == mujoco.mjtWrap.mjWRAP_JOINT]].tolist())
    return joints
