"""Turns a robot's file into an `Arm`: works out which joints it drives, where its tool is, and its collision shapes.

Joints and bodies are given by their ids in the file's model. The hand is the body of the last arm joint.
"""

from pathlib import Path

import mujoco
import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.robots import read_robot
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, rigid, transform
from perception.robot.config import WorkcellConfig
from perception.robot.model.arm import Arm
from perception.robot.model.convex import corners
from perception.robot.model.gripper import Fingers, axes_along, fit_fingers, snap_to_axis
from perception.robot.model.roles import (
    BodyPoint,
    find_arm_joints,
    find_gripper_joint,
    find_tool_point,
    joints_in_subtree,
    require_known,
)
from perception.robot.model.servo_file import read_residuals, write_servos
from perception.robot.model.servo_presets import choose_servos
from perception.robot.model.skeleton import (
    add_hull,
    bodies_to,
    body_poses,
    home_qpos,
    placement,
    skeleton,
)
from perception.scene.robot import link_meshes

_OPEN_JAW_CLEARANCE = 0.01  # Metres between the part and each open jaw.
_MIN_TOOL_OFFSET = 0.01  # Metres from the last joint, within which a tool point says nothing of the tool's direction.
_MIN_PASSIVE_ARMATURE = 0.001  # In kg m^2.
_MAX_FINGER_OVERHANG = 0.04  # Metres by which fingers may reach beyond a point that is taken for the tool.

# Links collide with the table and the part, and not with each other.
_LINK_COLLISION_FILTER = {"contype": 1, "conaffinity": 0}


def robot_path(config: WorkcellConfig, grasps: bool) -> Path:
    """The user's robot file, or else that of the built-in arm, which has a gripper if the task `grasps`."""
    if config.robot:
        return config.robot
    return Path(__file__).with_name("gripper_arm.xml" if grasps else "arm.xml")


def open_gap_for(part_width: float) -> float:
    """The metres between the fingertips when the jaws are open for a part of this width."""
    return part_width + 2 * _OPEN_JAW_CLEARANCE


def load_arm_with_any_gripper(config: WorkcellConfig) -> Arm:
    """The arm, which drives its gripper if its file has one. This is for moving it without a task."""
    path = robot_path(config, grasps=False)
    has_gripper = find_gripper_joint(read_robot(path, whole=True).model, config, path) is not None
    arm, _ = load_arm(config, part_width=0.0 if has_gripper else None)
    return arm


def load_arm(config: WorkcellConfig, part_width: float | None = None) -> tuple[Arm, dict[str, float]]:
    """Returns the arm, and the joint positions of its file's keyframe `home` by name, which are empty without one.

    Given a `part_width` in metres, the arm drives its gripper, and the tool is between the fingertips when they are
    open for that part. Otherwise the gripper is rigid.
    """
    path = robot_path(config, grasps=part_width is not None)
    _, source = read_robot(path, whole=True)
    links = link_meshes(source)
    gripper = find_gripper_joint(source, config, path)
    tool_point = find_tool_point(source, config, path)
    arm_joints = find_arm_joints(source, tool_point, gripper, path)
    hand = source.jnt_bodyid[arm_joints[-1]]
    hand_from_tool = _tool_pose(source, links, arm_joints[-1], tool_point)
    is_guessed_point = tool_point is not None and not config.tool
    if is_guessed_point and gripper is not None:
        hand_from_tip = _tool_pose(source, links, arm_joints[-1], None)
        if (invert(hand_from_tool) @ hand_from_tip)[2, 3] > _MAX_FINGER_OVERHANG:  # The point is only the flange.
            hand_from_tool = hand_from_tip
    if tool_point is None:
        say(f"{path} names no tool, so it is the tip of {source.body(hand).name}. Set workcell.tool for another.")

    driven_joints = list(arm_joints)
    moving_joints = set(arm_joints)
    if part_width is not None:
        if gripper is None:
            raise UserError(
                f"{path} has no joint that looks like a gripper's. Set workcell.gripper to it, or attach a gripper in "
                "a robot YAML file (docs/guides/arms.md), or use --task reach."
            )
        driven_joints.append(gripper)
        moving_joints |= joints_in_subtree(source, hand)
        require(
            gripper in moving_joints,
            f"workcell.gripper is not beyond the tool's link in {path}. Check it and workcell.tool.",
        )
    driven_names = [source.joint(joint).name for joint in driven_joints]
    require(all(driven_names), f"{path} has a joint with no name. Name every joint.")
    _check_joint_names(source, config, path)

    spec = skeleton(source, moving_joints)
    _prepare_passive_joints(spec, driven_names)
    _add_servos(spec, source, driven_names, config, path)

    # The file may hold other objects as well. Only the robot's own tree and the world's shapes are kept.
    kept_roots = (0, source.body_rootid[hand])
    links = {body: mesh for body, mesh in links.items() if source.body_rootid[body] in kept_roots}
    collision_points = {body: mesh.part.vertices for body, mesh in links.items()}
    jaws = None
    if part_width is not None:
        fingers = fit_fingers(spec.compile(), links, hand, driven_names[-1], hand_from_tool[:3, 2])
        jaws = fingers.jaws
        hand_from_tool = _tool_pose_between(fingers, open_gap_for(part_width))
        collision_points |= fingers.points_behind_pads
        _add_pads(spec, fingers)
    _add_link_hulls(spec, collision_points)
    spec.bodies[hand].add_site(name="tool", **placement(hand_from_tool))
    spec.compile()

    visual_meshes = {body: _simplify(mesh) for body, mesh in links.items()}
    return Arm(spec.to_xml(), visual_meshes, jaws), _home_keyframe(source, driven_names)


def _tool_pose(
    model: mujoco.MjModel, links: dict[int, Mesh], last_joint: int, tool_point: BodyPoint | None
) -> np.ndarray:
    """`hand_from_tool` (4, 4), with z pointing away from the last joint. Without a point, it is at the hand's tip."""
    hand = model.jnt_bodyid[last_joint]
    anchor = model.jnt_pos[last_joint]
    joint_axis = model.jnt_axis[last_joint]
    base_from_body = body_poses(model)
    hand_from_body = invert(base_from_body[hand]) @ base_from_body

    point_sets = [
        transform(hand_from_body[body], mesh.part.vertices)
        for body, mesh in links.items()
        if hand in bodies_to(model, body)
    ]
    if not point_sets:
        point_sets = [anchor + joint_axis * _MIN_TOOL_OFFSET]
    hand_points = np.vstack(point_sets)

    position = anchor
    if tool_point is not None:
        position = transform(hand_from_body[tool_point.body], tool_point.position)

    if np.linalg.norm(position - anchor) > _MIN_TOOL_OFFSET:
        direction = position - anchor
    else:
        hand_middle = (hand_points.min(axis=0) + hand_points.max(axis=0)) / 2
        direction = hand_middle - anchor
        # A bare flange's shape lies behind its joint, towards the link before it.
        from_parent = anchor - hand_from_body[model.body_parentid[hand], :3, 3]
        outwards = joint_axis * (from_parent @ joint_axis)
        if np.linalg.norm(outwards) > _MIN_TOOL_OFFSET and direction @ outwards < 0:
            direction = outwards
    forward = snap_to_axis(direction if direction.any() else joint_axis)

    if tool_point is None:
        hand_length = ((hand_points - anchor) @ forward).max()
        position = anchor + forward * hand_length
    most_perpendicular_axis = np.eye(3)[np.abs(forward).argmin()]
    return rigid(axes_along(forward, most_perpendicular_axis), position)


def _tool_pose_between(fingers: Fingers, gap: float) -> np.ndarray:
    """`hand_from_tool` (4, 4), halfway between the fingertips when they are `gap` metres apart."""
    midpoint = [np.interp(gap, fingers.jaws.gaps, coordinates) for coordinates in fingers.midpoints.T]
    return rigid(fingers.tool_axes, np.array(midpoint))


def _check_joint_names(model: mujoco.MjModel, config: WorkcellConfig, path: Path) -> None:
    names = [model.joint(joint).name for joint in range(model.njnt)]
    require_known(config.actuators, [*names, "all"], "workcell.actuators", path)
    require_known(config.home, names, "workcell.home", path)


def _prepare_passive_joints(spec: mujoco.MjSpec, driven_names: list[str]) -> None:
    for joint in spec.joints:
        if joint.name in driven_names:
            continue
        # A linkage's friction is its servo's. Files often let its passive joints inherit that of the arm's.
        joint.frictionloss = 0
        # MuJoCo's constraints are as soft as their bodies are light, so fingers of a few grams would splay.
        joint.armature = max(joint.armature, _MIN_PASSIVE_ARMATURE)


def _add_servos(
    spec: mujoco.MjSpec, source: mujoco.MjModel, joints: list[str], config: WorkcellConfig, path: Path
) -> None:
    settings = choose_servos(source, joints, config, path)
    write_servos(spec, joints, settings, read_residuals(source, joints))


def _add_pads(spec: mujoco.MjSpec, fingers: Fingers) -> None:
    for index, pad in enumerate(fingers.pads):
        spec.bodies[pad.body].add_geom(
            name=f"pad{index}",
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=pad.half_size,
            **placement(pad.body_from_pad),
            **_LINK_COLLISION_FILTER,
        )


def _add_link_hulls(spec: mujoco.MjSpec, points_by_body: dict[int, np.ndarray]) -> None:
    """Gives each body that can move the convex hull of its points (N, 3) as a collision shape."""
    can_move = spec.compile().body_weldid != 0
    for body, points in points_by_body.items():
        if can_move[body] and len(points):
            add_hull(spec, spec.bodies[body], f"link{body}", corners(points), **_LINK_COLLISION_FILTER)


def _simplify(mesh: Mesh) -> Mesh:
    """The coarse version of a link's mesh. Each vertex takes the colour of the nearest original one."""
    from scipy.spatial import KDTree

    assert mesh.colours is not None
    coarse = mesh.part.coarse
    if coarse is mesh.part:
        return mesh
    _, nearest = KDTree(mesh.part.vertices).query(coarse.vertices)
    return Mesh(coarse, mesh.colours[nearest])


def _home_keyframe(model: mujoco.MjModel, joints: list[str]) -> dict[str, float]:
    qpos = home_qpos(model)
    if qpos is None:
        return {}
    return {name: float(qpos[model.joint(name).qposadr[0]]) for name in joints}
