"""The simulated plant on which logs are replayed: one joint on a test bench, or a whole arm."""

from collections.abc import Sequence

import mujoco
import numpy as np

from perception.formats.joint_logs import UNNAMED, JointLog
from perception.robot.model.servo_file import ServoSettings, joint_units, read_servos, write_servos
from perception.robot.model.skeleton import skeleton
from perception.robot.sim import servos
from perception.robot.sim.physics import BatchPhysics

TIMESTEP = 0.005
"""Seconds, of the physics."""
_GRAVITY = 9.81  # m/s^2.
_UNLOADED_TORQUE_LIMIT = 0.2  # N m. Without a load, it only sets the scale of the torques.


def bench_spec(load_kg: float, load_m: float) -> mujoco.MjSpec:
    """Returns a test bench: one hinge, with a point mass on a massless rod that hangs straight down at zero.

    The torque limit, around which the search begins, is twice what holds the rod level.
    """
    torque_limit = 2 * _GRAVITY * load_kg * load_m
    if torque_limit == 0:
        torque_limit = _UNLOADED_TORQUE_LIMIT
    spec = mujoco.MjSpec()
    body = spec.worldbody.add_body(name="load", mass=max(load_kg, 1e-6), ipos=(0, 0, -load_m), inertia=[1e-9] * 3)
    body.explicitinertial = True
    body.add_joint(name=UNNAMED, axis=(0, 1, 0), actfrcrange=(-torque_limit, torque_limit))
    return spec


class Plant:
    """The `joints` of the model `source`, under its gravity. Its other joints are held at zero.

    `overrides` replace the model's servo settings, by joint.
    """

    def __init__(
        self, source: mujoco.MjModel, joints: Sequence[str], overrides: dict[str, dict[str, float]] | None = None
    ) -> None:
        self.joints = list(joints)
        self.units = joint_units(source, joints)
        """(J,) what counts as a radian of each joint: 1 for a hinge, and a length in metres for a slide."""
        settings, guessed_joints = read_servos(source, joints, overrides)
        settings["kd"][np.isin(joints, guessed_joints)] = 0  # It is not fitted, so a guess would stay in the fit.
        self.stated_settings = settings
        """The servo settings (J,) that the robot's file states or implies."""

        spec = skeleton(source, [source.joint(name).id for name in joints])
        spec.option.timestep = TIMESTEP
        write_servos(spec, joints, settings, {})
        self.model = spec.compile()
        self.offsets = np.zeros(len(joints))
        """(J,) a reading plus its offset is the position in the model."""
        self.stops: np.ndarray | None = None

    def limit_by(self, stops: np.ndarray) -> None:
        """Puts the lowest and the highest readings (2, J) that the arm allows in place of the model's limits."""
        self.model.jnt_limited[:] = False
        self.stops = stops


class Recording:
    """Joint logs, resampled to the physics' timestep and padded to one length, for replay under many settings at once.

    Each log is replayed from its start, but only the part from `span[0]` to `span[1]`, as fractions of its duration,
    is scored.
    """

    def __init__(self, plant: Plant, logs: Sequence[JointLog], span: tuple[float, float] = (0, 1)) -> None:
        start, end = span
        self.plant = plant
        self.names = [log.name for log in logs]
        self.time = np.arange(0, end * max(log.time[-1] for log in logs), TIMESTEP)
        """(T,) seconds."""

        resampled = [_resample(log, self.time) for log in logs]
        self.command = np.stack([log.command for log in resampled])
        """(L, T, J), like the next two."""
        self.enabled = np.stack([log.enabled for log in resampled])
        self.position = np.stack([log.position for log in resampled])
        self.scored = np.array([_between(self.time, start * log.time[-1], end * log.time[-1]) for log in logs])
        """(L, T) bool."""

        # The N rows of the logs that are scored, one log after the other.
        log_indices = []
        times = []
        positions = []
        for index, log in enumerate(logs):
            is_scored = _between(log.time, start * log.time[-1], min(end * log.time[-1], self.time[-1]))
            log_indices.append(np.full(is_scored.sum(), index))
            times.append(log.time[is_scored])
            positions.append(log.position[is_scored])
        self._row_logs = np.concatenate(log_indices)
        self._row_steps = np.concatenate(times) / TIMESTEP
        self._row_positions = np.vstack(positions)
        self._physics_by_size: dict[int, BatchPhysics] = {}

    def replay(
        self, settings: ServoSettings, residual: np.ndarray | None = None, offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Plays the logged commands open loop from each log's first position, and returns positions (C, L, T, J).

        There are C candidates, each with its servo settings (C, J) and perhaps its residual weights (C, J, H).
        `offsets` (C, J) take the place of the plant's.
        """
        num_candidates = len(settings["kp"])
        num_logs = len(self.names)
        env_ids = np.arange(num_candidates * num_logs)
        physics = self._physics(len(env_ids))
        if offsets is None:
            offsets = np.tile(self.plant.offsets, (num_candidates, 1))
        offsets = offsets.repeat(num_logs, axis=0)
        commands = np.tile(self.command, (num_candidates, 1, 1)) + offsets[:, None]
        enabled = np.tile(self.enabled, (num_candidates, 1, 1))

        motors = servos.Servos(physics, self.plant.model, self.plant.joints)
        if residual is not None:
            motors.residual[:] = residual.repeat(num_logs, axis=0)
        settings_per_env = {key: values.repeat(num_logs, axis=0) for key, values in settings.items()}
        motors.configure(env_ids, settings_per_env, commands[:, 0])
        physics.reset(env_ids)
        qpos = physics.data["qpos"]
        qpos[:, motors.positions] = np.tile(self.position[:, 0], (num_candidates, 1)) + offsets

        positions = np.empty_like(commands)
        for step in range(len(self.time)):
            if self.plant.stops is not None:
                _hold_at_stops(physics, motors, self.plant.stops[:, None] + offsets)
            positions[:, step] = qpos[:, motors.positions] - offsets
            motors.drive(commands[:, step], 1, powered=enabled[:, step])
        return positions.reshape(num_candidates, *self.command.shape)

    def errors(self, positions: np.ndarray) -> np.ndarray:
        """Returns the errors (..., N, J) of positions (..., L, T, J) at the logs' N scored rows.

        The positions are interpolated to the rows' times. Interpolating a log instead would cut its corners.
        """
        steps = self._row_steps.astype(int).clip(0, len(self.time) - 2)
        fractions = (self._row_steps - steps)[:, None]
        before = positions[..., self._row_logs, steps, :]
        after = positions[..., self._row_logs, steps + 1, :]
        return before + (after - before) * fractions - self._row_positions

    def _physics(self, num_envs: int) -> BatchPhysics:
        if num_envs not in self._physics_by_size:
            self._physics_by_size[num_envs] = BatchPhysics(self.plant.model, num_envs, servos.FIELDS)
        return self._physics_by_size[num_envs]


def _hold_at_stops(physics: BatchPhysics, motors: servos.Servos, stops: np.ndarray) -> None:
    """`stops` is (2, N, J)."""
    positions = physics.data["qpos"][:, motors.positions]
    held = positions.clip(*stops)
    physics.data["qpos"][:, motors.positions] = held
    physics.data["qvel"][:, motors.dofs] *= held == positions


def _resample(log: JointLog, time: np.ndarray) -> JointLog:
    """Returns the log at other times (T,). Each command holds until the next, and positions are interpolated."""
    latest_rows = np.searchsorted(log.time, time + 1e-9, "right") - 1
    position = np.column_stack([np.interp(time, log.time, joint_positions) for joint_positions in log.position.T])
    return JointLog(log.name, log.joints, time, log.command[latest_rows], position, log.enabled[latest_rows])


def _between(time: np.ndarray, first: float, last: float) -> np.ndarray:
    return (time >= first) & (time <= last)
