"""All in a PyBullet simulation that is not the arm: the table and fixtures, the free bodies, and their friction."""

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry.poses import invert
from perception.robot.model.skeleton import body_poses, pose_from_quaternion
from perception.robot.sim.bullet import urdf as write
from perception.robot.sim.bullet.client import Client, as_pose


def colliding_geoms(model: mujoco.MjModel, bodies: list[int] | np.ndarray) -> list[int]:
    collides = (model.geom_contype != 0) | (model.geom_conaffinity != 0)
    return np.flatnonzero(collides & np.isin(model.geom_bodyid, bodies)).tolist()


def add_fixtures(client: Client, model: mujoco.MjModel, data: mujoco.MjData) -> int:
    """Adds the shapes that cannot move, such as the table, as one body. Returns its id."""
    base_from_body = body_poses(model)
    is_mocap = model.body_mocapid >= 0  # A task's fixed objects, which each episode has in a place of its own.
    base_from_body[is_mocap, :3, 3] = data.mocap_pos[model.body_mocapid[is_mocap]]
    urdf = write.new_urdf()
    for geom in colliding_geoms(model, np.flatnonzero(is_mocap | (model.body_weldid == 0))):
        write.attach_geom(urdf, model, geom, write.ROOT_LINK, base_from_body[model.geom_bodyid[geom]], client.folder)
    return client.load(urdf, is_fixed=True)


def set_contact_friction(client: Client, model: mujoco.MjModel, bodies: list[int]) -> None:
    """Gives every contact with the part the coefficient that it has in MuJoCo. Without a part, those with the table.

    MuJoCo takes the coefficient of the shape with the higher priority, or else the larger. PyBullet multiplies the two.
    """
    part_geoms = np.flatnonzero(model.geom_bodyid == model.nbody - 1)
    has_part = model.jnt_type[-1] == mujoco.mjtJoint.mjJNT_FREE
    reference = part_geoms[0] if has_part else 0
    frictions = model.geom_friction[:, 0]
    precedence = np.sign(model.geom_priority - model.geom_priority[reference])
    with_reference = np.select(
        [precedence > 0, precedence < 0], [frictions, frictions[reference]], frictions.clip(min=frictions[reference])
    )
    factors = with_reference / np.sqrt(frictions[reference])
    factors_by_link = {write.geom_link_name(geom): factor for geom, factor in enumerate(factors)}
    for body in bodies:
        for name, link in client.joint_indices(body).items():
            if name in factors_by_link:
                # Without anchors, a held part creeps out of the jaws.
                client.changeDynamics(body, link, lateralFriction=factors_by_link[name], frictionAnchor=1)


class FreeBody:
    """The body on one of the model's free joints. PyBullet places it by its centre of mass and its principal axes."""

    def __init__(self, client: Client, model: mujoco.MjModel, joint: int) -> None:
        self._client = client
        self.body = int(model.jnt_bodyid[joint])
        self._qpos = slice(model.jnt_qposadr[joint], model.jnt_qposadr[joint] + 7)
        self._qvel = slice(model.jnt_dofadr[joint], model.jnt_dofadr[joint] + 6)
        self._body_from_inertial = write.body_from_inertial(model, self.body)

        base_from_body = body_poses(model)
        root_from_body = invert(base_from_body[self.body] @ self._body_from_inertial) @ base_from_body
        urdf = write.new_urdf()
        welded_bodies = np.flatnonzero(model.body_weldid == self.body).tolist()
        for body in welded_bodies:
            link = urdf[0] if body == self.body else write.attach_link(urdf, f"body {body}", write.ROOT_LINK, np.eye(4))
            write.copy_inertial(link, model, body, root_from_body[body])
        for geom in colliding_geoms(model, welded_bodies):
            body = model.geom_bodyid[geom]
            write.attach_geom(urdf, model, geom, write.ROOT_LINK, root_from_body[body], client.folder)
        self.id = client.load(urdf, is_fixed=False)

    def place(self, qpos: np.ndarray, qvel: np.ndarray) -> None:
        """Takes its state from the whole model's `qpos` (nq,) and `qvel` (nv,)."""
        base_from_body = pose_from_quaternion(*np.split(qpos[self._qpos], [3]))
        base_from_inertial = base_from_body @ self._body_from_inertial
        velocity, spin_in_body = np.split(qvel[self._qvel], 2)
        spin = base_from_body[:3, :3] @ spin_in_body
        centre_velocity = velocity + np.cross(spin, base_from_inertial[:3, 3] - base_from_body[:3, 3])
        quaternion = Rotation.from_matrix(base_from_inertial[:3, :3]).as_quat()
        self._client.resetBasePositionAndOrientation(self.id, base_from_inertial[:3, 3], quaternion)
        self._client.resetBaseVelocity(self.id, centre_velocity, spin)

    def read(self, qpos: np.ndarray, qvel: np.ndarray) -> None:
        """Writes its state into those arrays."""
        base_from_inertial = as_pose(*self._client.getBasePositionAndOrientation(self.id))
        base_from_body = base_from_inertial @ invert(self._body_from_inertial)
        centre_velocity, spin = np.array(self._client.getBaseVelocity(self.id))
        velocity = centre_velocity - np.cross(spin, base_from_inertial[:3, 3] - base_from_body[:3, 3])
        quaternion = Rotation.from_matrix(base_from_body[:3, :3]).as_quat(scalar_first=True)
        qpos[self._qpos] = np.concatenate([base_from_body[:3, 3], quaternion])
        qvel[self._qvel] = np.concatenate([velocity, spin @ base_from_body[:3, :3]])
