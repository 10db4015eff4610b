"""Queries on a MuJoCo model's kinematic tree, and a copy of that tree without its shapes (its skeleton).

Joints and bodies are given by their ids in the model.
"""

from collections.abc import Collection
from typing import Any, TypedDict

import mujoco
import numpy as np

from perception.geometry.chain import Chain
from perception.geometry.poses import rigid

_HINGE = mujoco.mjtJoint.mjJNT_HINGE.value
_SLIDE = mujoco.mjtJoint.mjJNT_SLIDE.value
_MIN_MASS = 1e-6  # Kilograms. MuJoCo refuses a moving body without mass or inertia.
_MIN_INERTIA = 1e-12  # In kg m^2.


class Placement(TypedDict):
    """A pose, as the keyword arguments that MuJoCo takes for a site or a geom."""

    pos: np.ndarray
    quat: np.ndarray


def simple_joints(model: mujoco.MjModel) -> list[int]:
    """The joints with one degree of freedom, which are the hinges and the slides."""
    return [joint for joint in range(model.njnt) if model.jnt_type[joint] in (_HINGE, _SLIDE)]


def leader_joints(model: mujoco.MjModel) -> dict[int, int]:
    """For each joint that an equality constraint ties to another, such as a gripper's second finger, that other."""
    is_coupling = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_obj2id >= 0)
    return dict(zip(model.eq_obj1id[is_coupling].tolist(), model.eq_obj2id[is_coupling].tolist(), strict=True))


def home_qpos(model: mujoco.MjModel) -> np.ndarray | None:
    """The whole `qpos` (nq,) of the keyframe named `home`, or None if the model has no such keyframe."""
    if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home") < 0:
        return None
    return model.key("home").qpos.copy()


def joint_name(model: mujoco.MjModel, joint: int) -> str:
    """The joint's name, or one made from its id if it has none."""
    return model.joint(joint).name or f"joint{joint}"


def bodies_to(model: mujoco.MjModel, body: int) -> list[int]:
    """The bodies on the path from the world to `body`, with both ends."""
    if body == 0:
        return [0]
    return [*bodies_to(model, model.body_parentid[body]), int(body)]


def joints_to(model: mujoco.MjModel, body: int) -> list[int]:
    """The hinges and slides that move `body`, from the base outwards."""
    bodies = bodies_to(model, body)
    return [joint for joint in simple_joints(model) if model.jnt_bodyid[joint] in bodies]


def body_poses(model: mujoco.MjModel, qpos: np.ndarray | None = None) -> np.ndarray:
    """Forward kinematics: `base_from_body` (nbody, 4, 4) at `qpos` (nq,), or at the model's reference pose."""
    data = mujoco.MjData(model)
    data.qpos = model.qpos0 if qpos is None else qpos
    mujoco.mj_kinematics(model, data)
    poses = np.tile(np.eye(4), (model.nbody, 1, 1))
    poses[:, :3, :3] = data.xmat.reshape(-1, 3, 3)
    poses[:, :3, 3] = data.xpos
    return poses


def pose_from_quaternion(position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    """A pose (4, 4) from a position (3,) and a quaternion (4,) in MuJoCo's order: w, x, y, z."""
    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, quaternion)
    return rigid(rotation.reshape(3, 3), position)


def placement(pose: np.ndarray) -> Placement:
    """Converts a pose (4, 4) to MuJoCo's position and quaternion."""
    quaternion = np.empty(4)
    mujoco.mju_mat2Quat(quaternion, pose[:3, :3].ravel())
    return {"pos": pose[:3, 3], "quat": quaternion}


def chain_to(model: mujoco.MjModel, body: int, body_from_end: np.ndarray) -> Chain:
    """The kinematic chain from the base to a frame that is fixed to `body`, at `body_from_end` (4, 4)."""
    data = mujoco.MjData(model)
    data.qpos[model.jnt_qposadr[simple_joints(model)]] = 0
    mujoco.mj_kinematics(model, data)
    base_from_body = rigid(data.xmat[body].reshape(3, 3), data.xpos[body])
    joints = joints_to(model, body)
    is_slide = model.jnt_type[joints] == _SLIDE
    return Chain(data.xanchor[joints], data.xaxis[joints], is_slide, base_from_body @ body_from_end)


def skeleton(source: mujoco.MjModel, joints: Collection[int]) -> mujoco.MjSpec:
    """A small, self-contained copy of a model: its bodies, masses, joints and couplings, and no shapes.

    The bodies keep their ids. Only `joints` are copied, so the model is rigid at all its other joints.
    """
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.compiler.balanceinertia = True
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.gravity = source.opt.gravity
    bodies = [spec.worldbody]
    for body in range(1, source.nbody):
        parent = bodies[source.body_parentid[body]]
        bodies.append(_copy_body(source, body, parent))
    for joint in sorted(joints):
        _copy_joint(source, joint, bodies[source.jnt_bodyid[joint]])
    for equality in np.flatnonzero(source.eq_active0).tolist():
        if source.eq_type[equality] == mujoco.mjtEq.mjEQ_JOINT:
            _copy_joint_coupling(source, equality, spec, joints)
        elif source.eq_type[equality] == mujoco.mjtEq.mjEQ_CONNECT:
            _copy_loop_closure(source, equality, spec, joints)
    return spec


def add_hull(
    spec: mujoco.MjSpec, body: mujoco.MjsBody, name: str, points: np.ndarray, **geom_attributes: Any
) -> mujoco.MjsGeom:
    """Adds the convex hull of `points` (N, 3) to `body`, as a geom whose mesh is called `name`."""
    mesh = spec.add_mesh(name=name)
    mesh.uservert = points.ravel()
    return body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name, **geom_attributes)


def _copy_body(source: mujoco.MjModel, body_id: int, parent: mujoco.MjsBody) -> mujoco.MjsBody:
    original = source.body(body_id)
    body = parent.add_body(name=original.name or f"body{body_id}", pos=original.pos, quat=original.quat)
    body.explicitinertial = True
    body.simple = False
    body.gravcomp = source.body_gravcomp[body_id]
    body.mass = max(original.mass[0], _MIN_MASS)
    body.inertia = np.maximum(original.inertia, _MIN_INERTIA)
    body.ipos = original.ipos
    body.iquat = original.iquat
    return body


def _copy_joint(source: mujoco.MjModel, joint_id: int, body: mujoco.MjsBody) -> None:
    original = source.joint(joint_id)
    qpos_index = source.jnt_qposadr[joint_id]
    dof = source.jnt_dofadr[joint_id]
    joint = body.add_joint(name=joint_name(source, joint_id), pos=original.pos, axis=original.axis)
    joint.type = mujoco.mjtJoint(original.type[0])
    joint.limited = int(original.limited[0])
    joint.range = original.range
    joint.ref = source.qpos0[qpos_index]
    joint.springref = source.qpos_spring[qpos_index]
    joint.stiffness[0] = source.jnt_stiffness[joint_id]
    joint.damping[0] = source.dof_damping[dof]
    joint.armature = source.dof_armature[dof]
    joint.frictionloss = source.dof_frictionloss[dof]


def _copy_joint_coupling(source: mujoco.MjModel, equality: int, spec: mujoco.MjSpec, joints: Collection[int]) -> None:
    """Copies a constraint that makes one joint follow another, if both are among `joints`."""
    follower = source.eq_obj1id[equality]
    leader = source.eq_obj2id[equality]
    if follower not in joints or leader not in joints:
        return
    constraint = spec.add_equality(
        type=mujoco.mjtEq.mjEQ_JOINT,
        objtype=mujoco.mjtObj.mjOBJ_JOINT,
        name1=joint_name(source, follower),
        name2=joint_name(source, leader),
        data=source.eq_data[equality],
    )
    _stiffen(constraint)


def _copy_loop_closure(source: mujoco.MjModel, equality: int, spec: mujoco.MjSpec, joints: Collection[int]) -> None:
    """Copies a constraint that pins two bodies together, as in a four-bar linkage, if either is on one of `joints`."""
    ends = [source.eq_obj1id[equality], source.eq_obj2id[equality]]
    data = source.eq_data[equality].copy()
    if source.eq_objtype[equality] == mujoco.mjtObj.mjOBJ_SITE:
        # The skeleton has no sites, so their bodies are pinned instead, at the first site's position.
        data[:3] = source.site_pos[ends[0]]
        bodies = source.site_bodyid[ends]
    else:
        bodies = ends
    moving_bodies = {source.jnt_bodyid[joint] for joint in joints}
    if not any(source.body_weldid[body] in moving_bodies for body in bodies):
        return
    constraint = spec.add_equality(
        type=mujoco.mjtEq.mjEQ_CONNECT,
        objtype=mujoco.mjtObj.mjOBJ_BODY,
        name1=spec.bodies[bodies[0]].name,
        name2=spec.bodies[bodies[1]].name,
        data=data,
    )
    _stiffen(constraint)


def _stiffen(constraint: mujoco.MjsEquality) -> None:
    constraint.solref = (0.01, 1)
    constraint.solimp[:2] = (0.99, 0.99)
