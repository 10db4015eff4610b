"""The actuator model. Training drives it, and `identify` fits it.

MuJoCo itself has the PD loop with its torque limit, the damping that gives the torque-speed line, Coulomb friction
and the delay. This adds friction that grows with the load and at rest, heat, a deadband, backlash and the residual
network.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perception.robot.config import MAX_DELAY
from perception.robot.model.servo_file import Settings, joint_units, read_residuals
from perception.robot.sim.physics import Physics

FIELDS = (
    "actuator_gainprm", "actuator_biasprm", "actuator_forcerange", "actuator_delay", "dof_damping", "dof_armature",
    "dof_frictionloss",
)  # fmt: skip
HIDDEN = np.array([
    [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 0], [0, 4, 0], [0, 16, 0],
    [2, 3, 0], [2, -3, 0], [0, 3, 2], [0, -3, 2], [2, 0, 2], [2, 0, -2],
]).T  # fmt: skip
"""(3, H) the residual network's fixed first layer, over the motor's torque, the speed and the load. It has no biases,
since a servo behaves alike in both directions. Only the second layer is fitted."""
_HEATING_SECONDS = 20.0
_SLIDING = 1.0  # rad/s: the Stribeck speed.
_NO_LOAD = 0.01  # Of the torque limit.


class Servos:
    """For a model whose actuators are those of `joints`, in that order."""

    def __init__(self, physics: Physics, model: Any, joints: Sequence[str]) -> None:
        self._physics, self._timestep = physics, model.opt.timestep
        self.positions = np.array([model.joint(name).qposadr[0] for name in joints])
        self.dofs = np.array([model.joint(name).dofadr[0] for name in joints])
        self._sliding = _SLIDING * joint_units(model, joints)
        shape = physics.data["ctrl"].shape
        self.settings: Settings = {}
        self.residual = np.zeros((*shape, HIDDEN.shape[1]))
        """(N, J, H) the second layer, in torque limits."""
        for name, weights in read_residuals(model, joints).items():
            self.residual[:, joints.index(name)] = weights
        self.heat = np.zeros(shape)
        """(N, J): 0 when cold, and 1 after long at the torque limit."""
        self.slack = np.zeros(shape)
        """(N, J) by which the motor, and so its encoder, is ahead of the link."""
        self._start, self._obeyed = np.zeros(shape), np.zeros(shape)
        self._fresh, self._feels_load = np.ones(shape[0], bool), False

    def configure(self, which: np.ndarray, settings: Settings, start: np.ndarray) -> None:
        """Before the simulations `which` (n,) are reset. The servos hold `start` (n, J) until a command arrives.

        `settings` may add derating (the share of strength lost at full heat), deadband and backlash (each way).
        """
        for key, value in ({"derating": 0, "deadband": 0, "backlash": 0} | settings).items():
            self.settings.setdefault(key, np.zeros_like(self.heat))[which] = value
        model, own = self._physics.model, {key: value[which] for key, value in self.settings.items()}
        model["actuator_gainprm"][which, :, 0] = own["kp"]
        # MuJoCo fills a delay line with zeros at a reset, so commands are counted from the start.
        model["actuator_biasprm"][which, :, :3] = np.stack([own["kp"] * start, -own["kp"], -own["kd"]], -1)
        for name, key in (("dof_damping", "damping"), ("dof_armature", "armature"), ("dof_frictionloss", "friction")):
            model[name][which[:, None], self.dofs] = own[key]
        self._start[which] = self._obeyed[which] = start
        self.heat[which] = self.slack[which] = 0
        self._feels_load = any(
            it.any() for it in (self.settings["load_friction"], self.settings["stiction"], self.residual)
        )
        self._fresh[which] = True

    def loads(self) -> np.ndarray:
        """(N, J) what gravity and motion asked of each joint, at the last step of this episode."""
        data = self._physics.data
        return (data["qfrc_bias"] - data["qfrc_gravcomp"])[:, self.dofs] * ~self._fresh[:, None]

    def _torques(self) -> tuple[np.ndarray, np.ndarray]:
        """The motors', and the loads."""
        return self._physics.data["actuator_force"] * ~self._fresh[:, None], self.loads()

    def drive(
        self, targets: np.ndarray, steps: int, lateness: np.ndarray | float = 0.0, powered: np.ndarray | None = None
    ) -> None:
        """Steps the physics with targets (N, J). Where `powered` (N, J) is false, a joint has only `free_damping`."""
        own, model, (motor, load) = self.settings, self._physics.model, self._torques()
        obeyed = self._obeyed.clip(targets - own["deadband"], targets + own["deadband"])
        # The gears mesh on the side of travel, unless the link's weight holds them on one side.
        weighed = np.abs(load) > own["friction"] + _NO_LOAD * own["torque_limit"]
        travel = np.where(weighed, np.sign(load), self.slack + obeyed - self._obeyed)
        self.slack, self._obeyed = travel.clip(-own["backlash"], own["backlash"]), obeyed
        self.heat += (np.square(motor / own["torque_limit"]) - self.heat) * (steps * self._timestep / _HEATING_SECONDS)
        limit = own["torque_limit"] * (1 - own["derating"] * self.heat)
        if powered is not None:
            limit = np.where(powered, limit, 1e-9)
            model["dof_damping"][:, self.dofs] = np.where(powered, own["damping"], own["free_damping"])
        model["actuator_forcerange"][..., 0], model["actuator_forcerange"][..., 1] = -limit, limit
        model["actuator_delay"][:] = (own["delay"] + lateness).clip(0, MAX_DELAY)
        self._physics.data["ctrl"][:] = obeyed - self.slack - self._start
        for count in [1] * steps if self._feels_load else [steps]:
            if self._feels_load:
                self._feel_load()
            self._physics.step(count)
            self._fresh[:] = False

    def _feel_load(self) -> None:
        own, data, (motor, load) = self.settings, self._physics.data, self._torques()
        speed = data["qvel"][:, self.dofs]
        friction = own["friction"] + own["load_friction"] * np.abs(motor + load)
        friction *= 1 + own["stiction"] * np.exp(-np.abs(speed) / self._sliding)
        self._physics.model["dof_frictionloss"][:, self.dofs] = friction
        if self.residual.any():
            torques = np.stack([motor, speed * own["damping"], load], axis=-1)
            hidden = np.tanh(torques / own["torque_limit"][..., None] @ HIDDEN)
            data["qfrc_applied"][:, self.dofs] = own["torque_limit"] * (hidden * self.residual).sum(axis=-1)
