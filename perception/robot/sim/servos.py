"""The actuator model, which policy training drives and `sim2real identify` fits.

MuJoCo itself simulates the PD loop with its torque limit, the damping that gives the torque-speed line, Coulomb
friction and the delay. This module adds load-dependent friction, stiction, thermal derating, a deadband, backlash and
a small residual network.

In array shapes, N is the number of environments and J the number of driven joints.
"""

from collections.abc import Sequence

import mujoco
import numpy as np

from perception.robot.config import MAX_DELAY
from perception.robot.model.servo_file import ServoSettings, joint_units, read_residuals
from perception.robot.sim.physics import Physics

FIELDS = (
    "actuator_gainprm",
    "actuator_biasprm",
    "actuator_forcerange",
    "actuator_delay",
    "dof_damping",
    "dof_armature",
    "dof_frictionloss",
)
"""The fields of `mjModel` that `Servos` writes, so that each environment needs its own copy of them."""

RESIDUAL_HIDDEN_WEIGHTS = np.array([
    [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 0], [0, 4, 0], [0, 16, 0],
    [2, 3, 0], [2, -3, 0], [0, 3, 2], [0, -3, 2], [2, 0, 2], [2, 0, -2],
]).T  # fmt: skip
"""(3, H) the weights of the residual network's hidden layer, whose inputs are the motor's torque, speed and load.

This layer is fixed, and only the output layer is fitted. It has no biases, since a servo is alike in both directions.
"""

_OPTIONAL_SETTINGS = {"derating": 0, "deadband": 0, "backlash": 0}
_THERMAL_TIME_CONSTANT = 20.0  # Seconds.
_STRIBECK_SPEED = 1.0  # In rad/s. Stiction decays by a factor of e at this speed.
_NEGLIGIBLE_LOAD = 0.01  # As a fraction of the torque limit.
_UNPOWERED_TORQUE_LIMIT = 1e-9  # In N m.


class Servos:
    """The servos of all environments. The actuators of `model` must be those of `joints`, in that order."""

    def __init__(self, physics: Physics, model: mujoco.MjModel, joints: Sequence[str]) -> None:
        self._physics = physics
        self._timestep = model.opt.timestep
        self._stribeck_speeds = _STRIBECK_SPEED * joint_units(model, joints)
        shape = physics.data["ctrl"].shape

        self.positions = np.array([model.joint(name).qposadr[0] for name in joints])
        """(J,) the index of each joint in `qpos`."""
        self.dofs = np.array([model.joint(name).dofadr[0] for name in joints])
        """(J,) the index of each joint in `qvel`."""
        self.settings: ServoSettings = {}
        """(N, J) for each key that `configure` has been given."""
        self.residual = np.zeros((*shape, RESIDUAL_HIDDEN_WEIGHTS.shape[1]))
        """(N, J, H) the weights of the residual network's output layer, in multiples of the torque limit."""
        for name, weights in read_residuals(model, joints).items():
            self.residual[:, joints.index(name)] = weights
        self.heat = np.zeros(shape)
        """(N, J): 0 when a motor is cold, and 1 after a long time at its torque limit."""
        self.backlash_offset = np.zeros(shape)
        """(N, J) by which each motor, and so its encoder, is ahead of its link, in radians or metres."""

        self._start_positions = np.zeros(shape)
        self._setpoints = np.zeros(shape)  # The targets after the deadband.
        self._just_reset = np.ones(shape[0], bool)  # The simulator's forces are then still those of the last episode.
        self._has_load_effects = False

    def configure(self, env_ids: np.ndarray, settings: ServoSettings, start_positions: np.ndarray) -> None:
        """Sets up the servos of the environments `env_ids` (n,). Call it before their physics is reset.

        Args:
            env_ids: (n,) indices.
            settings: (n, J) or (J,) for each of SERVO_KEYS. It may add `derating` (the fraction of the torque limit
                that is lost at full heat), `deadband` and `backlash` (both each way), and `free_damping`.
            start_positions: (n, J), which the servos hold until the first command arrives.
        """
        for key, values in (_OPTIONAL_SETTINGS | settings).items():
            if key not in self.settings:
                self.settings[key] = np.zeros_like(self.heat)
            self.settings[key][env_ids] = values

        model = self._physics.model
        kp = self.settings["kp"][env_ids]
        kd = self.settings["kd"][env_ids]
        model["actuator_gainprm"][env_ids, :, 0] = kp
        # A reset fills MuJoCo's delay buffer with zeros, so the bias makes a control of zero mean the start position.
        model["actuator_biasprm"][env_ids, :, :3] = np.stack([kp * start_positions, -kp, -kd], axis=-1)
        rows = env_ids[:, None]
        model["dof_damping"][rows, self.dofs] = self.settings["damping"][env_ids]
        model["dof_armature"][rows, self.dofs] = self.settings["armature"][env_ids]
        model["dof_frictionloss"][rows, self.dofs] = self.settings["friction"][env_ids]

        self._start_positions[env_ids] = start_positions
        self._setpoints[env_ids] = start_positions
        self.heat[env_ids] = 0
        self.backlash_offset[env_ids] = 0
        self._just_reset[env_ids] = True
        self._has_load_effects = bool(
            self.settings["load_friction"].any() or self.settings["stiction"].any() or self.residual.any()
        )

    def loads(self) -> np.ndarray:
        """The gravity and Coriolis torques (N, J) at the last physics step. They are zero just after a reset."""
        data = self._physics.data
        torques = data["qfrc_bias"] - data["qfrc_gravcomp"]
        return torques[:, self.dofs] * ~self._just_reset[:, None]

    def remaining_motion(self) -> np.ndarray:
        """How far (N, J) each link has yet to move if no other command comes, allowing for sag and friction."""
        kp = self.settings["kp"]
        positions = self._physics.data["qpos"][:, self.positions]
        errors = self._setpoints - self.backlash_offset - positions - self.loads() / kp
        held_by_friction = self._physics.model["dof_frictionloss"][:, self.dofs] / kp
        return errors - errors.clip(-held_by_friction, held_by_friction)

    def drive(
        self,
        targets: np.ndarray,
        num_steps: int,
        extra_delay: np.ndarray | float = 0.0,
        powered: np.ndarray | None = None,
    ) -> None:
        """Commands the servos, and advances the physics.

        Args:
            targets: (N, J) joint positions, in radians or metres.
            num_steps: The number of physics steps to take.
            extra_delay: (N, 1) seconds that are added to the servos' delay during these steps.
            powered: (N, J) bool. Where it is false, the motor gives no torque and the joint has its `free_damping`.
        """
        settings = self.settings
        model = self._physics.model
        self._apply_deadband_and_backlash(targets)
        self._update_heat(num_steps * self._timestep)

        torque_limit = settings["torque_limit"] * (1 - settings["derating"] * self.heat)
        if powered is not None:
            torque_limit = np.where(powered, torque_limit, _UNPOWERED_TORQUE_LIMIT)
            model["dof_damping"][:, self.dofs] = np.where(powered, settings["damping"], settings["free_damping"])
        model["actuator_forcerange"][..., 0] = -torque_limit
        model["actuator_forcerange"][..., 1] = torque_limit
        model["actuator_delay"][:] = (settings["delay"] + extra_delay).clip(0, MAX_DELAY)
        self._physics.data["ctrl"][:] = self._setpoints - self.backlash_offset - self._start_positions

        if self._has_load_effects:
            for _ in range(num_steps):
                self._apply_load_effects()
                self._step_physics(1)
        else:
            self._step_physics(num_steps)

    def _step_physics(self, num_steps: int) -> None:
        self._physics.step(num_steps)
        self._just_reset[:] = False

    def relative_torques(self) -> np.ndarray:
        """(N, J) the motors' torques, as fractions of their limits."""
        return self._motor_torques() / self.settings["torque_limit"]

    def _motor_torques(self) -> np.ndarray:
        """(N, J) at the last physics step. They are zero just after a reset."""
        return self._physics.data["actuator_force"] * ~self._just_reset[:, None]

    def _apply_deadband_and_backlash(self, targets: np.ndarray) -> None:
        settings = self.settings
        setpoints = self._setpoints.clip(targets - settings["deadband"], targets + settings["deadband"])
        # The gears mesh on the side of travel, unless the link's weight holds them against one side.
        loads = self.loads()
        is_loaded = np.abs(loads) > settings["friction"] + _NEGLIGIBLE_LOAD * settings["torque_limit"]
        offset_from_travel = self.backlash_offset + setpoints - self._setpoints
        offset = np.where(is_loaded, np.sign(loads), offset_from_travel)
        self.backlash_offset = offset.clip(-settings["backlash"], settings["backlash"])
        self._setpoints = setpoints

    def _update_heat(self, seconds: float) -> None:
        """A first-order thermal model, in which heating goes with the square of the torque."""
        steady_state_heat = np.square(self.relative_torques())
        self.heat += (steady_state_heat - self.heat) * (seconds / _THERMAL_TIME_CONSTANT)

    def _apply_load_effects(self) -> None:
        """Sets the friction and the residual torque for the next physics step, from the last step's torques."""
        settings = self.settings
        data = self._physics.data
        motor_torques = self._motor_torques()
        loads = self.loads()
        speeds = data["qvel"][:, self.dofs]

        friction = settings["friction"] + settings["load_friction"] * np.abs(motor_torques + loads)
        friction *= 1 + settings["stiction"] * np.exp(-np.abs(speeds) / self._stribeck_speeds)
        self._physics.model["dof_frictionloss"][:, self.dofs] = friction

        if self.residual.any():
            torques = np.stack([motor_torques, speeds * settings["damping"], loads], axis=-1)
            inputs = torques / settings["torque_limit"][..., None]
            activations = np.tanh(inputs @ RESIDUAL_HIDDEN_WEIGHTS)
            data["qfrc_applied"][:, self.dofs] = settings["torque_limit"] * (activations * self.residual).sum(axis=-1)
