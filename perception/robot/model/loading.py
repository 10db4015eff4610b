"""Turns a robot's file into an `Arm`: which joints it has, where its tool is, and what it collides with."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.robots import read_robot
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, rigid, transform
from perception.robot.config import WorkcellConfig
from perception.robot.model import skeleton as bones
from perception.robot.model.arm import Arm
from perception.robot.model.convex import corners
from perception.robot.model.gripper import fit_fingers, frame_along, snapped
from perception.robot.model.servo_file import is_actuated, read_residuals, read_servos, write_servos
from perception.scene.robot import link_meshes

CLEARANCE = 0.01
"""Metres between the part and each open jaw."""
_FINGER = re.compile("grip|finger|jaw|claw|knuckle|driver", re.IGNORECASE)
_TOOL_SITE = re.compile(r"tool|tcp|pinch|grip|grasp|attach|end_?eff|(^|_)eef?(_|$)", re.IGNORECASE)
_TOOL_LINK = re.compile(r"tool|tcp|grip.*frame|end_?eff|(^|_)eef?(_|$)", re.IGNORECASE)
_COLLIDES = {"contype": 1, "conaffinity": 0}  # With the table and the part, and not with other links.


def robot_path(config: WorkcellConfig, grasps: bool) -> Path:
    return config.robot or Path(__file__).with_name("gripper_arm.xml" if grasps else "arm.xml")


def require_known(names: Iterable[str], known: Iterable[str], key: str, path: Path) -> None:
    known = [name for name in known if name]
    for name in names:
        require(name in known, f"{key} names {name}, which {path} lacks. Choose among {', '.join(known)}.")


def _gripper_joint(model: Any, config: WorkcellConfig, path: Path) -> int | None:
    names = {bones.joint_name(model, joint): joint for joint in bones.simple_joints(model)}
    if config.gripper:
        require_known([config.gripper], names, "workcell.gripper", path)
        return names[config.gripper]
    followers = set(model.eq_obj1id[model.eq_type == mujoco.mjtEq.mjEQ_JOINT])
    likely = [joint for name, joint in names.items() if _FINGER.search(name)]
    return min(likely, key=lambda joint: (not is_actuated(model, joint), joint in followers), default=None)


def _tool_point(model: Any, config: WorkcellConfig, path: Path) -> tuple[int, np.ndarray] | None:
    """A body, and the point (3,) in its frame. Of several likely names, the furthest along the arm."""
    sites = {model.site(it).name: (model.site_bodyid[it], model.site_pos[it]) for it in range(model.nsite)}
    links = {model.body(it).name: (it, np.zeros(3)) for it in range(1, model.nbody)}
    if config.tool:
        require_known([config.tool], links | sites, "workcell.tool", path)
        return (links | sites)[config.tool]
    likely = [it for name, it in sites.items() if _TOOL_SITE.search(name)]
    likely = likely or [it for name, it in links.items() if _TOOL_LINK.search(name)]
    return max(likely, key=lambda it: len(bones.lineage(model, it[0])), default=None)


def _arm_joints(model: Any, body: int, gripper: int | None) -> list[int]:
    def is_finger(joint: int) -> bool:
        return joint == gripper or bool(gripper is not None and joint > gripper)

    return [joint for joint in bones.joints_above(model, body) if not is_finger(joint)]


def _hand(
    model: Any, links: dict[int, Mesh], config: WorkcellConfig, gripper: int | None, path: Path
) -> tuple[list[int], np.ndarray]:
    """The arm's joints, and the tool's pose (4, 4) in the frame of the last one's body."""
    named = _tool_point(model, config, path)
    ends = [named[0]] if named else range(model.nbody) if gripper is None else [model.jnt_bodyid[gripper]]
    joints = max((_arm_joints(model, body, gripper) for body in ends), key=len)
    require(joints, f"No joint of {path} moves its tool. Set workcell.tool to the site or link at the arm's end.")
    hand, anchor, poses = model.jnt_bodyid[joints[-1]], model.jnt_pos[joints[-1]], bones.posed(model)
    hand_from_body = invert(poses[hand]) @ poses
    beyond = [
        transform(hand_from_body[it], links[it].part.vertices) for it in links if hand in bones.lineage(model, it)
    ]
    points = np.vstack(beyond or [anchor + model.jnt_axis[joints[-1]] * 0.01])
    point = transform(hand_from_body[named[0]], named[1]) if named else anchor
    towards = (
        point if np.linalg.norm(point - anchor) > 0.01 else (points.min(axis=0) + points.max(axis=0)) / 2
    ) - anchor
    forward = snapped(towards if towards.any() else model.jnt_axis[joints[-1]])
    if not named:
        point = anchor + forward * ((points - anchor) @ forward).max()
        say(f"{path} names no tool, so it is the tip of {model.body(hand).name}. Set workcell.tool for another.")
    return joints, rigid(frame_along(forward, np.eye(3)[np.abs(forward).argmin()]), point)


def _simplified(link: Mesh) -> Mesh:
    from scipy.spatial import KDTree

    assert link.colours is not None
    coarse = link.part.coarse
    return (
        link
        if coarse is link.part
        else Mesh(coarse, link.colours[KDTree(link.part.vertices).query(coarse.vertices)[1]])
    )


def load_arm(config: WorkcellConfig, part_width: float | None = None) -> tuple[Arm, dict[str, float]]:
    """The arm, and the joints of its file's keyframe `home`, if it has one.

    With a `part_width` it has its gripper, and the tool is between the jaws when they are open for that part.
    """
    path = robot_path(config, part_width is not None)
    source = read_robot(path, whole=True)[1]
    links, gripper = link_meshes(source), _gripper_joint(source, config, path)
    driven, hand_from_tool = _hand(source, links, config, gripper, path)
    hand, moving = source.jnt_bodyid[driven[-1]], set(driven)
    if part_width is not None:
        require(gripper is not None, f"No joint of {path} is named like a gripper's. Set workcell.gripper to it.")
        assert gripper is not None
        driven = [*driven, gripper]
        moving |= {it for it in bones.simple_joints(source) if hand in bones.lineage(source, source.jnt_bodyid[it])}
        require(
            gripper in moving, f"workcell.gripper is not beyond the tool's link in {path}. Check it and workcell.tool."
        )
    names = [bones.joint_name(source, joint) for joint in driven]
    require(all(source.joint(joint).name for joint in driven), f"{path} has a joint with no name. Name every joint.")
    every = [source.joint(joint).name for joint in range(source.njnt)]
    require_known(config.actuators, [*every, "all"], "workcell.actuators", path)
    require_known(config.home, every, "workcell.home", path)
    servos, guessed = read_servos(source, names, config.actuators)
    if guessed:
        say(f"{path} has no servo for {', '.join(guessed)}. They are guessed: `sim2real identify` measures them.")
    spec = bones.skeleton(source, moving)
    write_servos(spec, names, servos, read_residuals(source, names))
    links = {it: link for it, link in links.items() if source.body_rootid[it] in (0, source.body_rootid[hand])}
    shapes, jaws = {body: link.part.vertices for body, link in links.items()}, None
    if part_width is not None:
        fingers = fit_fingers(spec.compile(), links, hand, names[-1], hand_from_tool[:3, 2])
        jaws, shapes = fingers.jaws, shapes | fingers.rests
        middle = [np.interp(part_width + 2 * CLEARANCE, jaws.gaps, axis) for axis in fingers.middles.T]
        hand_from_tool = rigid(fingers.hand_from_tool, np.array(middle))
        for number, (body, pose, half_size) in enumerate(fingers.pads):
            box = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": half_size}
            spec.bodies[body].add_geom(name=f"pad{number}", **box, **bones.placement(pose), **_COLLIDES)
    carried = spec.compile().body_weldid != 0
    for body, points in shapes.items():
        if carried[body] and len(points):
            bones.add_hull(spec, spec.bodies[body], f"link{body}", corners(points), **_COLLIDES)
    spec.bodies[hand].add_site(name="tool", **bones.placement(hand_from_tool))
    spec.compile()
    arm = Arm(spec.to_xml(), {body: _simplified(link) for body, link in links.items()}, jaws)
    if mujoco.mj_name2id(source, mujoco.mjtObj.mjOBJ_KEY, "home") < 0:
        return arm, {}
    return arm, dict(zip(names, source.key("home").qpos[source.jnt_qposadr[driven]].tolist(), strict=True))
