"""One episode in PyBullet.

PyBullet finds the contacts, solves the constraints and integrates the motion. MuJoCo's model says what is in the scene,
and its formulas give the servo model its loads and its gravity compensation. MuJoCo never takes a step here.
"""

import math

import mujoco
import numpy as np

from perception.robot.model.skeleton import simple_joints
from perception.robot.sim.bullet.arm import BulletArm
from perception.robot.sim.bullet.arm_urdf import ArmUrdf
from perception.robot.sim.bullet.client import Client, pybullet
from perception.robot.sim.bullet.objects import FreeBody, add_fixtures, colliding_geoms, set_contact_friction

_MAX_TIMESTEP = 1 / 240  # Seconds. It is PyBullet's default.


class Simulation:
    """Builds the scene of `model` in `client`, in place of what was there. `data` holds its inputs and its state."""

    def __init__(self, client: Client, description: ArmUrdf, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._client = client
        self._model = model
        self._data = data
        joints = simple_joints(model)
        self._positions = model.jnt_qposadr[joints]
        self._dofs = model.jnt_dofadr[joints]
        self._driven_positions = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        self._driven_dofs = model.jnt_dofadr[model.actuator_trnid[:, 0]]
        self._substeps = math.ceil(model.opt.timestep / _MAX_TIMESTEP)
        self._timestep = model.opt.timestep / self._substeps
        self._past_controls: list[np.ndarray] = []

        client.resetSimulation()
        client.setGravity(*model.opt.gravity)
        # Without a fixed order of the colliding pairs, the same episode would not end alike twice.
        client.setPhysicsEngineParameter(fixedTimeStep=self._timestep, deterministicOverlappingPairs=True)
        arm_geoms = colliding_geoms(model, list(description.links))
        self._arm = BulletArm(client, description, model, arm_geoms, self._rotor_inertias())
        free_joints = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_FREE).tolist()
        self._free_bodies = [FreeBody(client, model, joint) for joint in free_joints]
        fixtures = add_fixtures(client, model, data)
        set_contact_friction(client, model, [self._arm.id, fixtures, *(body.id for body in self._free_bodies)])

    def place(self) -> None:
        """Takes the positions and the velocities from `data`."""
        data = self._data
        self._arm.place(data.qpos[self._positions], data.qvel[self._dofs])
        for body in self._free_bodies:
            body.place(data.qpos, data.qvel)

    def step(self, num_steps: int) -> None:
        """Advances by `num_steps` of the model's timestep, and writes the results into `data`."""
        data = self._data
        self._arm.set_friction(self._model.dof_frictionloss[self._dofs])
        pushed_bodies = np.flatnonzero(data.xfrc_applied.any(axis=1)).tolist()
        for _ in range(num_steps * self._substeps):
            self._arm.apply_torques(self._joint_torques())
            for body in pushed_bodies:
                self._push(body)
            self._client.stepSimulation()
            positions, velocities = self._arm.read()
            data.qacc[self._dofs] = (velocities - data.qvel[self._dofs]) / self._timestep
            data.qpos[self._positions] = positions
            data.qvel[self._dofs] = velocities
        for free_body in self._free_bodies:
            free_body.read(data.qpos, data.qvel)
        if self._model.nsensor:
            self._read_imu()

    def _rotor_inertias(self) -> np.ndarray:
        """The armature (K,), plus the timestep times the damping, which makes that damping implicit and stable."""
        model = self._model
        damping = model.dof_damping.copy()
        damping[self._driven_dofs] -= model.actuator_biasprm[:, 2]
        return (model.dof_armature + self._timestep * damping)[self._dofs]

    def _joint_torques(self) -> np.ndarray:
        """(K,) of the servos, the dampers, the springs and the gravity compensation."""
        model = self._model
        data = self._data
        self._update_kinematics()
        offset, per_position, per_velocity = model.actuator_biasprm[:, :3].T
        demand = model.actuator_gainprm[:, 0] * self._delayed_controls() + offset
        demand += per_position * data.qpos[self._driven_positions] + per_velocity * data.qvel[self._driven_dofs]
        data.actuator_force = demand.clip(*model.actuator_forcerange.T)

        torques = data.qfrc_passive + data.qfrc_applied
        torques[self._driven_dofs] += data.actuator_force
        return torques[self._dofs]

    def _delayed_controls(self) -> np.ndarray:
        """Records the present controls, and returns those (J,) of each servo's delay ago. Earlier ones are 0."""
        history = self._past_controls
        history.append(self._data.ctrl.copy())
        controls = np.zeros(self._model.nu)
        for actuator, delay in enumerate(self._model.actuator_delay.tolist()):
            steps_ago = round(delay / self._timestep)
            if steps_ago < len(history):
                controls[actuator] = history[-1 - steps_ago][actuator]
        return controls

    def _update_kinematics(self) -> None:
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_comPos(self._model, self._data)
        mujoco.mj_fwdVelocity(self._model, self._data)

    def _push(self, body: int) -> None:
        """Applies `xfrc_applied` to a body of the arm, at its centre of mass, for one step."""
        force, torque = np.split(self._data.xfrc_applied[body], 2)
        link = self._arm.link_index(body)
        self._client.applyExternalForce(self._arm.id, link, force, self._data.xipos[body], pybullet.WORLD_FRAME)
        self._client.applyExternalTorque(self._arm.id, link, torque, pybullet.WORLD_FRAME)

    def _read_imu(self) -> None:
        """Fills `sensordata` from the joints' motion in PyBullet, by kinematics alone."""
        self._update_kinematics()
        mujoco.mj_sensorVel(self._model, self._data)
        mujoco.mj_rnePostConstraint(self._model, self._data)
        mujoco.mj_sensorAcc(self._model, self._data)
