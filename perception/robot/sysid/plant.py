"""What was logged, as a model: one joint on a test bench, or an arm. It replays logs under many settings at once."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mujoco
import numpy as np

from perception.formats.joint_logs import UNNAMED, JointLog
from perception.robot.model.servo_file import Settings, joint_units, read_servos, write_servos
from perception.robot.model.skeleton import skeleton
from perception.robot.sim import servos
from perception.robot.sim.physics import BatchPhysics

TIMESTEP = 0.005
_UNLOADED_TORQUE = 0.2  # N m. Without a load it only sets the scale.


def bench_spec(load_kg: float, load_m: float) -> Any:
    """A `mujoco.MjSpec` of a point mass on a massless arm, which hangs straight down at zero."""
    spec = mujoco.MjSpec()
    body = spec.worldbody.add_body(name="load", mass=max(load_kg, 1e-6), ipos=(0, 0, -load_m), inertia=[1e-9] * 3)
    body.explicitinertial, torque = True, 2 * 9.81 * load_kg * load_m or _UNLOADED_TORQUE
    body.add_joint(name=UNNAMED, axis=(0, 1, 0), actfrcrange=(-torque, torque))
    return spec


class Plant:
    """The `joints` of `source`, an MjModel, under its gravity. Its other joints are held at their zero."""

    def __init__(self, source: Any, joints: Sequence[str]) -> None:
        self.joints, self.units = list(joints), joint_units(source, joints)
        self.stated, guessed = read_servos(source, joints)
        self.stated["kd"][np.isin(joints, guessed)] = 0  # It is not fitted, so a guess would stay in the fit.
        spec = skeleton(source, [source.joint(name).id for name in joints])
        spec.option.timestep = TIMESTEP
        write_servos(spec, joints, self.stated, {})
        self.model = spec.compile()


class Recording:
    """Logs on the physics' own clock, padded to one length."""

    def __init__(self, plant: Plant, logs: Sequence[JointLog], span: tuple[float, float] = (0, 1)) -> None:
        """Only the share `span` of each log is scored."""
        self.names, self.plant = [log.name for log in logs], plant
        self.time = time = np.arange(0, span[1] * max(log.time[-1] for log in logs), TIMESTEP)
        rows = [np.searchsorted(log.time, time + 1e-9, "right") - 1 for log in logs]
        self.command = np.stack([log.command[at] for log, at in zip(logs, rows, strict=True)])
        """(L, T, J), like the next two."""
        self.enabled = np.stack([log.enabled[at] for log, at in zip(logs, rows, strict=True)])
        self.position = np.array([[np.interp(time, log.time, it) for it in log.position.T] for log in logs]).mT
        self.scored = np.array([(time >= span[0] * log.time[-1]) & (time <= span[1] * log.time[-1]) for log in logs])
        """(L, T)"""
        kept = [(it.time >= span[0] * it.time[-1]) & (it.time <= min(span[1] * it.time[-1], time[-1])) for it in logs]
        self._logs = np.repeat(range(len(logs)), [rows.sum() for rows in kept])
        self._steps = np.concatenate([log.time[rows] for log, rows in zip(logs, kept, strict=True)]) / TIMESTEP
        self._readings = np.vstack([log.position[rows] for log, rows in zip(logs, kept, strict=True)])
        self._physics = cache(lambda count: BatchPhysics(plant.model, count, servos.FIELDS))

    def replay(self, settings: Settings, residual: np.ndarray | None = None) -> np.ndarray:
        """Positions (C, L, T, J), open loop from each log's first, for settings (C, J) and residuals (C, J, H)."""
        candidates, logs = len(settings["kp"]), len(self.names)
        physics, everyone = self._physics(candidates * logs), np.arange(candidates * logs)
        motors = servos.Servos(physics, self.plant.model, self.plant.joints)
        if residual is not None:
            motors.residual[:] = residual.repeat(logs, axis=0)
        command, enabled = (np.tile(it, (candidates, 1, 1)) for it in (self.command, self.enabled))
        motors.configure(everyone, {key: it.repeat(logs, axis=0) for key, it in settings.items()}, command[:, 0])
        physics.reset(everyone)
        qpos, positions = physics.data["qpos"], np.empty_like(command)
        qpos[:, motors.positions] = np.tile(self.position[:, 0], (candidates, 1))
        for step in range(len(self.time)):
            positions[:, step] = qpos[:, motors.positions]
            motors.drive(command[:, step], 1, powered=enabled[:, step])
        return positions.reshape(candidates, *self.command.shape)

    def errors(self, positions: np.ndarray) -> np.ndarray:
        """(..., N, J) for positions (..., L, T, J), at the logs' own moments: between them, a log cuts corners."""
        steps = self._steps.astype(int).clip(0, len(self.time) - 2)
        before, after = positions[..., self._logs, steps, :], positions[..., self._logs, steps + 1, :]
        return before + (after - before) * (self._steps - steps)[:, None] - self._readings
