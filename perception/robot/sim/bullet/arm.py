"""The arm in a PyBullet simulation, with the rotors and the linkages that a URDF cannot describe.

In array shapes, K is the number of hinges and slides, which includes those that only follow the gripper's joint.
"""

from xml.etree.ElementTree import Element, SubElement

import mujoco
import numpy as np

from perception.errors import require
from perception.geometry.poses import invert, rigid, rotation_between, transform
from perception.robot.model.skeleton import joint_name, simple_joints
from perception.robot.sim.bullet import urdf as write
from perception.robot.sim.bullet.arm_urdf import ArmUrdf
from perception.robot.sim.bullet.client import Client, pybullet

# PyBullet has no armature, so each joint is geared to a rotor on the ground that has this inertia. The iterative solver
# would take thousands of iterations to couple that to a finger of a few grams, so a hinge's link carries a little.
_ARMATURE_ON_LINK = 0.02
_MIN_ROTOR_INERTIA = 1e-9
_RIGID = 1e6  # The force limit of a constraint that must not yield.
_COUPLING_ERP = 0.2  # The fraction of a mimic joint's error that a step corrects. It is PyBullet's for other joints.
_Z_AXIS = np.array([0.0, 0.0, 1.0])


class BulletArm:
    """Loads the arm of one episode, at its zero pose.

    Args:
        client: The simulation.
        description: The arm's URDF.
        model: The episode's model, with its randomized masses.
        geoms: The model's collision shapes that are on the arm.
        rotor_inertias: (K,) in kg m^2, or kilograms for a slide.
    """

    def __init__(
        self,
        client: Client,
        description: ArmUrdf,
        model: mujoco.MjModel,
        geoms: list[int],
        rotor_inertias: np.ndarray,
    ) -> None:
        self._client = client
        self._description = description
        self._model = model
        joints = simple_joints(model)

        urdf = description.randomized(model)
        for geom in geoms:
            body = model.geom_bodyid[geom]
            link_from_body = description.link_from_body[body]
            write.attach_geom(urdf, model, geom, description.links[body], link_from_body, client.folder)
        for joint in joints:
            self._attach_flywheel(urdf, joint)
        self.id = client.load(urdf, is_fixed=True)

        indices = client.joint_indices(self.id)
        self._indices = [indices[joint_name(model, joint)] for joint in joints]
        self._link_indices = {client.getJointInfo(self.id, index)[12].decode(): index for index in self._indices}
        is_hinge = model.jnt_type[joints] == mujoco.mjtJoint.mjJNT_HINGE
        inertias_on_links = rotor_inertias * _ARMATURE_ON_LINK * is_hinge
        for joint, inertia in zip(joints, inertias_on_links, strict=True):
            client.changeDynamics(self.id, indices[f"flywheel {joint}"], localInertiaDiagonal=(0, 0, inertia))
        self._rotors = self._add_rotors(rotor_inertias - inertias_on_links)

        for equality in np.flatnonzero(model.eq_active0).tolist():
            if model.eq_type[equality] == mujoco.mjtEq.mjEQ_JOINT:
                self._couple_joints(equality, indices)
            else:
                self._close_loop(equality)

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The joints' positions (K,) and velocities (K,)."""
        states = np.array([state[:2] for state in self._client.getJointStates(self.id, self._indices)])
        return states[:, 0], states[:, 1]

    def place(self, positions: np.ndarray, velocities: np.ndarray) -> None:
        for rotor, index in enumerate(self._indices):
            self._client.resetJointState(self.id, index, positions[rotor], velocities[rotor])
            self._client.resetJointState(self._rotors, rotor, 0, velocities[rotor])

    def set_friction(self, torques: np.ndarray) -> None:
        """Coulomb friction (K,), as motors of that strength that try to stand still."""
        self._client.setJointMotorControlArray(self.id, self._indices, pybullet.VELOCITY_CONTROL, forces=torques)

    def apply_torques(self, torques: np.ndarray) -> None:
        """(K,) for the next step."""
        self._client.setJointMotorControlArray(self.id, self._indices, pybullet.TORQUE_CONTROL, forces=torques)

    def link_index(self, body: int) -> int:
        """The link that carries one of the model's bodies."""
        return self._link_indices[self._description.links[body]]

    def _attach_flywheel(self, urdf: Element, joint: int) -> None:
        """Adds a link whose z axis is the joint's."""
        body = self._model.jnt_bodyid[joint]
        body_from_flywheel = rigid(rotation_between(_Z_AXIS, self._model.jnt_axis[joint]))
        link_from_flywheel = self._description.link_from_body[body] @ body_from_flywheel
        write.attach_link(urdf, f"flywheel {joint}", self._description.links[body], link_from_flywheel)

    def _add_rotors(self, inertias: np.ndarray) -> int:
        urdf = write.new_urdf()
        for rotor, inertia in enumerate(inertias.clip(min=_MIN_ROTOR_INERTIA)):
            name = f"rotor {rotor}"
            write.set_inertial(write.add_link(urdf, name), np.eye(4), 1.0, np.full(3, inertia))
            joint = write.add_joint(urdf, name, "continuous", write.ROOT_LINK, name, np.eye(4))
            SubElement(joint, "axis", xyz="0 0 1")
        rotors = self._client.load(urdf, is_fixed=True)
        for rotor, index in enumerate(self._indices):
            self._client.setJointMotorControl2(rotors, rotor, pybullet.VELOCITY_CONTROL, force=0)
            self._add_gear(index, rotors, rotor, gearRatio=-1)
        return rotors

    def _add_gear(self, index: int, other_body: int, other_index: int, **settings: float) -> None:
        """Holds the joint's position, plus `gearRatio` times the other's, at `relativePositionTarget`."""
        origin = (0, 0, 0)
        gear = self._client.createConstraint(
            self.id, index, other_body, other_index, pybullet.JOINT_GEAR, _Z_AXIS, origin, origin
        )
        self._client.changeConstraint(gear, maxForce=_RIGID, **settings)

    def _couple_joints(self, equality: int, indices: dict[str, int]) -> None:
        """A mimic joint, which PyBullet does not read from a URDF."""
        model = self._model
        joints = [model.eq_obj1id[equality], model.eq_obj2id[equality]]
        follower, leader = (joint_name(model, joint) for joint in joints)
        offset, ratio, *higher_terms = model.eq_data[equality, :5]
        require(
            not any(higher_terms),
            f"The joint {follower} follows {leader} by a polynomial, and PyBullet has only gears of a fixed ratio. "
            "Score this arm in MuJoCo.",
        )
        follower_reference, leader_reference = model.qpos0[model.jnt_qposadr[joints]]
        target = follower_reference + offset - ratio * leader_reference
        self._add_gear(
            indices[follower],
            self.id,
            indices[leader],
            gearRatio=-ratio,
            relativePositionTarget=target,
            erp=_COUPLING_ERP,
        )

    def _close_loop(self, equality: int) -> None:
        """Pins two links of a linkage together."""
        model = self._model
        require(
            model.eq_type[equality] == mujoco.mjtEq.mjEQ_CONNECT,
            "The workcell has a constraint that is neither a mimic joint nor a pin. Score it in MuJoCo.",
        )
        bodies = [model.eq_obj1id[equality], model.eq_obj2id[equality]]
        links = [self.link_index(body) for body in bodies]
        pivots = []
        for body, link, anchor in zip(bodies, links, model.eq_data[equality, :6].reshape(2, 3), strict=True):
            base_from_body = self._client.link_pose(self.id, link) @ self._description.link_from_body[body]
            inertial_from_body = invert(self._client.inertial_pose(self.id, link)) @ base_from_body
            pivots.append(transform(inertial_from_body, anchor))
        pin = self._client.createConstraint(
            self.id, links[0], self.id, links[1], pybullet.JOINT_POINT2POINT, _Z_AXIS, *pivots
        )
        self._client.changeConstraint(pin, maxForce=_RIGID)
