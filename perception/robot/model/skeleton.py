"""A small, self-contained copy of a robot's model: its bodies, masses, joints and couplings, and no shapes."""

from collections.abc import Collection
from typing import Any

import mujoco
import numpy as np

from perception.geometry.chain import Chain
from perception.geometry.poses import rigid

_JOINTS = (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value)


def simple_joints(model: Any) -> list[int]:
    """The hinges and slides."""
    return [joint for joint in range(model.njnt) if model.jnt_type[joint] in _JOINTS]


def follower_joints(model: mujoco.MjModel) -> set[int]:
    """The ids of the joints that an equality constraint ties to another joint, such as a gripper's second finger."""
    is_joint_coupling = model.eq_type == mujoco.mjtEq.mjEQ_JOINT
    return set(model.eq_obj1id[is_joint_coupling].tolist())


def home_qpos(model: mujoco.MjModel) -> np.ndarray | None:
    """The whole `qpos` (nq,) of the keyframe named `home`, or None if the model has no such keyframe."""
    if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home") < 0:
        return None
    return model.key("home").qpos.copy()


def joint_name(model: Any, joint: int) -> str:
    return model.joint(joint).name or f"joint{joint}"


def lineage(model: Any, body: int) -> list[int]:
    """The bodies from the world to `body`."""
    return [*lineage(model, model.body_parentid[body]), int(body)] if body else [0]


def joints_above(model: Any, body: int) -> list[int]:
    return [joint for joint in simple_joints(model) if model.jnt_bodyid[joint] in lineage(model, body)]


def posed(model: Any, qpos: np.ndarray | None = None) -> np.ndarray:
    """`base_from_body` (B, 4, 4)."""
    data = mujoco.MjData(model)
    data.qpos = model.qpos0 if qpos is None else qpos
    mujoco.mj_kinematics(model, data)
    poses = np.tile(np.eye(4), (model.nbody, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = data.xmat.reshape(-1, 3, 3), data.xpos
    return poses


def from_quaternion(position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, quaternion)
    return rigid(rotation.reshape(3, 3), position)


def placement(pose: np.ndarray) -> dict[str, np.ndarray]:
    """A pose (4, 4), as the arguments of a site or a geom."""
    quaternion = np.empty(4)
    mujoco.mju_mat2Quat(quaternion, pose[:3, :3].ravel())
    return {"pos": pose[:3, 3], "quat": quaternion}


def chain_to(model: Any, body: int, body_from_end: np.ndarray) -> Chain:
    data, joints = mujoco.MjData(model), joints_above(model, body)
    data.qpos[model.jnt_qposadr[simple_joints(model)]] = 0
    mujoco.mj_kinematics(model, data)
    end = rigid(data.xmat[body].reshape(3, 3), data.xpos[body]) @ body_from_end
    return Chain(data.xanchor[joints], data.xaxis[joints], model.jnt_type[joints] == _JOINTS[1], end)


def _copy_couplings(source: Any, spec: Any, joints: Collection[int]) -> None:
    kinds, moving = mujoco.mjtEq, {source.jnt_bodyid[joint] for joint in joints}
    for index in np.flatnonzero(source.eq_active0):
        kind, ends = source.eq_type[index], (source.eq_obj1id[index], source.eq_obj2id[index])
        data = source.eq_data[index].copy()
        if kind == kinds.mjEQ_JOINT and set(ends) <= set(joints):
            named, what = [joint_name(source, end) for end in ends], mujoco.mjtObj.mjOBJ_JOINT
        elif kind == kinds.mjEQ_CONNECT:
            if source.eq_objtype[index] == mujoco.mjtObj.mjOBJ_SITE:
                data[:3], ends = source.site_pos[ends[0]], tuple(source.site_bodyid[list(ends)])
            if not moving & {source.body_weldid[end] for end in ends}:
                continue
            named, what = [spec.bodies[end].name for end in ends], mujoco.mjtObj.mjOBJ_BODY
        else:
            continue
        equality = spec.add_equality(type=kinds(kind), objtype=what, name1=named[0], name2=named[1], data=data)
        equality.solref, equality.solimp[:2] = (0.01, 1), (0.99, 0.99)


def skeleton(source: Any, joints: Collection[int]) -> Any:
    """A `mujoco.MjSpec` with the same bodies in the same order. Only `joints` move."""
    spec = mujoco.MjSpec()
    spec.compiler.degree, spec.compiler.balanceinertia = False, True
    spec.option.integrator, spec.option.gravity = mujoco.mjtIntegrator.mjINT_IMPLICITFAST, source.opt.gravity
    bodies = [spec.worldbody]
    for index in range(1, source.nbody):
        old = source.body(index)
        body = bodies[old.parentid[0]].add_body(name=old.name or f"body{index}", pos=old.pos, quat=old.quat)
        body.explicitinertial, body.simple, body.gravcomp = True, False, source.body_gravcomp[index]
        body.mass, body.inertia = max(old.mass[0], 1e-6), np.maximum(old.inertia, 1e-12)
        body.ipos, body.iquat = old.ipos, old.iquat
        bodies.append(body)
    for index in sorted(joints):
        old, dof = source.joint(index), source.jnt_dofadr[index]
        joint = bodies[old.bodyid[0]].add_joint(name=joint_name(source, index), pos=old.pos, axis=old.axis)
        joint.type, joint.limited, joint.range = mujoco.mjtJoint(old.type[0]), int(old.limited[0]), old.range
        joint.ref, joint.springref = source.qpos0[old.qposadr[0]], source.qpos_spring[old.qposadr[0]]
        joint.stiffness[0], joint.damping[0] = source.jnt_stiffness[index], source.dof_damping[dof]
        joint.armature, joint.frictionloss = source.dof_armature[dof], source.dof_frictionloss[dof]
    _copy_couplings(source, spec, joints)
    return spec


def add_hull(spec: Any, body: Any, name: str, points: np.ndarray, **settings: Any) -> Any:
    spec.add_mesh(name=name).uservert = points.ravel()
    return body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name, **settings)
