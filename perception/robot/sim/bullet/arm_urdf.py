"""The arm's links, joints and inertias as a URDF: derived from the policy's own model, or read from the user's file.

Joints and bodies are given by their ids in the MuJoCo model. At the zero pose, every joint's position is 0.
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.errors import UserError, require
from perception.formats.files import one_line, require_file
from perception.geometry.poses import invert, rigid
from perception.robot.model.skeleton import body_poses, joint_name, simple_joints
from perception.robot.sim.bullet import urdf as write
from perception.robot.sim.bullet.client import Client, pybullet

_COMPARED_POSES = 20
_MAX_POSITION_ERROR = 0.002  # Metres between a link of the user's URDF and the policy's own.
_MAX_ROTATION_ERROR = np.radians(1)


@dataclass(frozen=True, eq=False)
class ArmUrdf:
    urdf: Element
    """It has no shapes. Its moving joints are those of the model, with the same names."""
    model: mujoco.MjModel
    """With the nominal masses."""
    links: dict[int, str]
    """For each body that moves, the link that carries it."""
    link_from_body: dict[int, np.ndarray]
    """(4, 4) for each of those."""

    def randomized(self, episode_model: mujoco.MjModel) -> Element:
        """A copy of the URDF whose links differ from it as those of `episode_model` do from the nominal model."""
        urdf = copy.deepcopy(self.urdf)
        links = {link.get("name"): link for link in urdf.findall("link")}
        for body in np.unique(self.model.jnt_bodyid[simple_joints(self.model)]).tolist():
            inertial = {element.tag: element for element in links[self.links[body]].findall("inertial/*")}
            _scale(inertial["mass"], episode_model.body_mass[body] / self.model.body_mass[body])
            _scale(inertial["inertia"], episode_model.body_inertia[body].sum() / self.model.body_inertia[body].sum())
            shift = self.link_from_body[body][:3, :3] @ (episode_model.body_ipos[body] - self.model.body_ipos[body])
            centre = np.array(inertial["origin"].get("xyz", "0 0 0").split(), float)
            inertial["origin"].set("xyz", write.as_text(centre + shift))
        return urdf


def derive_arm_urdf(model: mujoco.MjModel) -> ArmUrdf:
    """Each joint gets a link whose origin is at the joint, and whose axes are the base's at the zero pose."""
    data = mujoco.MjData(model)
    data.qpos = _zero_pose(model)
    mujoco.mj_kinematics(model, data)
    urdf = write.new_urdf()
    links = {}
    for joint in simple_joints(model):
        name = joint_name(model, joint)
        links[name] = write.add_link(urdf, f"{name} link")
        parent_link = write.ROOT_LINK
        offset = data.xanchor[joint].copy()
        parent_dof = model.dof_parentid[model.jnt_dofadr[joint]]
        if parent_dof >= 0:
            parent_joint = model.dof_jntid[parent_dof]
            parent_link = f"{joint_name(model, parent_joint)} link"
            offset -= data.xanchor[parent_joint]
        element = write.add_joint(
            urdf, name, _joint_type(model, joint), parent_link, f"{name} link", rigid(translation=offset)
        )
        SubElement(element, "axis", xyz=write.as_text(data.xaxis[joint]))
        # PyBullet takes a range that runs backwards for no limit.
        lower, upper = write.as_text(model.jnt_range[joint] if model.jnt_limited[joint] else (1, -1)).split()
        SubElement(element, "limit", lower=lower, upper=upper, effort="0", velocity="0")

    base_from_link = {joint: rigid(translation=data.xanchor[joint]) for joint in simple_joints(model)}
    arm = _locate_bodies(urdf, model, base_from_link)
    for body, link_from_body in arm.link_from_body.items():
        if model.body_jntnum[body]:
            link = links[joint_name(model, _carrying_joint(model, body))]
        else:
            link = write.attach_link(urdf, f"body {body}", arm.links[body], np.eye(4))
        write.copy_inertial(link, model, body, link_from_body)
    return arm


def read_arm_urdf(path: Path, model: mujoco.MjModel) -> ArmUrdf:
    """The user's URDF, if it moves as `model` does. Joints that the model holds rigid are fixed at 0."""
    urdf = _read_urdf(path)
    names = [joint_name(model, joint) for joint in simple_joints(model)]
    moving = [joint.get("name", "") for joint in urdf.findall("joint") if joint.get("type") != "fixed"]
    missing = [name for name in names if name not in moving]
    require(
        not missing,
        f"{path} lacks the policy's joint(s) {', '.join(missing)}, and has {', '.join(moving) or 'none'}. Give the "
        "URDF of the policy's arm with the same joint names, or leave --robot out.",
    )
    massless_links = _keep_only_dynamics(urdf, names)

    client = Client()
    try:
        robot = client.load(urdf, is_fixed=True)
    except pybullet.error as error:
        raise UserError(
            f"PyBullet cannot load {path}. Check that its links form one tree, and that each joint has its limits."
        ) from error
    indices = client.joint_indices(robot)
    link_indices = {joint: indices[joint_name(model, joint)] for joint in simple_joints(model)}
    base_from_link = {joint: client.link_pose(robot, index) for joint, index in link_indices.items()}
    arm = _locate_bodies(urdf, model, base_from_link)
    _check_kinematics(arm, client, robot, link_indices, path)

    for body in model.jnt_bodyid[simple_joints(model)].tolist():
        if arm.links[body] in massless_links:
            write.copy_inertial(massless_links[arm.links[body]], model, body, arm.link_from_body[body])
    return arm


def _read_urdf(path: Path) -> Element:
    require_file(path)
    try:
        urdf = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not a valid URDF file: {one_line(error)}") from error
    require(urdf.tag == "robot", f"{path} is not a URDF. Leave --robot out, and one is derived from the policy's arm.")
    return urdf


def _zero_pose(model: mujoco.MjModel) -> np.ndarray:
    qpos = model.qpos0.copy()
    qpos[model.jnt_qposadr[simple_joints(model)]] = 0
    return qpos


def _joint_type(model: mujoco.MjModel, joint: int) -> str:
    if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
        return "prismatic"
    return "revolute" if model.jnt_limited[joint] else "continuous"


def _carrying_joint(model: mujoco.MjModel, body: int) -> int:
    """The last joint on the way from the base to `body`, or -1 if the body cannot move."""
    first_body = model.body_weldid[body]
    return int(model.body_jntadr[first_body] + model.body_jntnum[first_body] - 1) if first_body else -1


def _locate_bodies(urdf: Element, model: mujoco.MjModel, base_from_link: dict[int, np.ndarray]) -> ArmUrdf:
    """Finds the model's bodies on the URDF's links, given the zero pose (4, 4) of each joint's child link."""
    child_links = {
        joint.get("name"): child.attrib["link"] for joint in urdf.findall("joint") for child in joint.findall("child")
    }
    links = {}
    link_from_body = {}
    for body, base_from_body in enumerate(body_poses(model, _zero_pose(model))):
        joint = _carrying_joint(model, body)
        if joint in base_from_link:
            links[body] = child_links[joint_name(model, joint)]
            link_from_body[body] = invert(base_from_link[joint]) @ base_from_body
    return ArmUrdf(urdf, model, links, link_from_body)


def _keep_only_dynamics(urdf: Element, moving_joints: list[str]) -> dict[str, Element]:
    """Strips `urdf` in place to its inertias and joints. Returns the links that state no inertia, by name."""
    _remove_children(urdf, keep=("link", "joint"))
    for joint in urdf.findall("joint"):
        # The servo model has the joints' damping and friction.
        _remove_children(joint, keep=("parent", "child", "origin", "axis", "limit"))
        if joint.get("name") not in moving_joints:
            joint.set("type", "fixed")

    massless_links = {}
    for link in urdf.findall("link"):
        _remove_children(link, keep=("inertial",))
        if link.find("inertial/mass") is None or link.find("inertial/inertia") is None:
            write.set_inertial(link, np.eye(4), 0.0, np.zeros(3))
            massless_links[link.get("name", "")] = link
        elif link.find("inertial/origin") is None:
            SubElement(link[0], "origin")
    return massless_links


def _remove_children(element: Element, keep: tuple[str, ...]) -> None:
    element[:] = [child for child in element if child.tag in keep]


def _check_kinematics(arm: ArmUrdf, client: Client, robot: int, link_indices: dict[int, int], path: Path) -> None:
    """Compares the two simulators' forward kinematics at random poses, and names the first joint that differs."""
    model = arm.model
    joints = list(link_indices)
    low, high = np.where(model.jnt_limited[joints, None], model.jnt_range[joints], (-np.pi, np.pi)).T
    position_errors = np.zeros(model.njnt)
    rotation_errors = np.zeros(model.njnt)
    for positions in np.random.default_rng(0).uniform(low, high, (_COMPARED_POSES, len(joints))):
        qpos = model.qpos0.copy()
        qpos[model.jnt_qposadr[joints]] = positions
        base_from_body = body_poses(model, qpos)
        for index, position in zip(link_indices.values(), positions, strict=True):
            client.resetJointState(robot, index, position)
        for body, link_from_body in arm.link_from_body.items():
            joint = _carrying_joint(model, body)
            error = invert(base_from_body[body]) @ client.link_pose(robot, link_indices[joint]) @ link_from_body
            position_errors[joint] = max(position_errors[joint], float(np.linalg.norm(error[:3, 3])))
            rotation_errors[joint] = max(rotation_errors[joint], Rotation.from_matrix(error[:3, :3]).magnitude())

    for joint in joints:
        require(
            position_errors[joint] <= _MAX_POSITION_ERROR and rotation_errors[joint] <= _MAX_ROTATION_ERROR,
            f"{path} does not move as the policy's arm does: after the joint {joint_name(model, joint)}, they differ "
            f"by up to {position_errors[joint] * 1000:.0f} mm and {np.degrees(rotation_errors[joint]):.0f} degrees. "
            "Check that joint's origin and axis, and the zero of the one before it, or leave --robot out.",
        )


def _scale(element: Element, factor: float) -> None:
    """Multiplies all the attributes of a `mass` or an `inertia`."""
    for key, value in element.items():
        element.set(key, write.as_text([float(value) * factor]))
