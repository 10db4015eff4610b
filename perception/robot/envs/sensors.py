"""What the robot is told about an environment: late, noisy and slightly wrong."""

import numpy as np
from scipy.spatial.transform import Rotation

from perception.robot.config import MAX_DELAY
from perception.robot.envs.environment import Environment
from perception.robot.sim.world import random_directions

_IMU_SCALE = np.repeat([10.0, 1.0], 3)


class Sensors:
    def __init__(self, environment: Environment, rng: np.random.Generator) -> None:
        self._environment, self._rng, count = environment, rng, environment.count
        self._hz = environment.task.control_hz
        self._past = np.zeros((int(np.ceil(MAX_DELAY * self._hz)) + 2, *environment.joints.shape))
        self._now = 0
        self._bias = np.zeros((count, 6))
        self.calibration = np.tile(np.eye(4), (count, 1, 1))
        """(N, 4, 4) the `mount_from_camera` that the robot believes."""
        self.reset(np.arange(count))

    def reset(self, which: np.ndarray) -> None:
        """After the environment's own."""
        environment, own = self._environment, self._environment.dynamics
        self._past[:, which] = environment.joints[which]
        self._bias[which] = self._rng.normal(size=(len(which), 6)) * own["imu_drift"][which] * _IMU_SCALE
        shift, turn = random_directions((2, len(which)), self._rng)
        errors = np.tile(np.eye(4), (len(which), 1, 1))
        errors[:, :3, :3] = Rotation.from_rotvec(turn * own["hand_eye_turn"][which]).as_matrix()
        errors[:, :3, 3] = shift * own["hand_eye_shift"][which]
        self.calibration[which] = environment.workcell.mount_from_camera @ errors

    def _lateness(self, name: str, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(n,) in control steps."""
        delay, jitter = (self._environment.dynamics[f"{name}_{key}"][which, 0] for key in ("delay", "jitter"))
        return (delay + jitter * self._rng.uniform(-1, 1, len(delay))).clip(0) * self._hz

    def joints(self) -> np.ndarray:
        """(N, J). Call it once for each control step."""
        environment, own, length = self._environment, self._environment.dynamics, len(self._past)
        self._now += 1
        self._past[self._now % length] = environment.joints + environment.servos.slack
        share, whole = np.modf(self._lateness("joint").clip(0, length - 2))
        later, earlier = (
            self._past[(self._now - whole.astype(int) - back) % length, range(len(whole))] for back in (0, 1)
        )
        units = environment.workcell.arm.units
        readings = later + (earlier - later) * share[:, None]
        readings += self._rng.normal(size=readings.shape) * own["joint_noise"] * units
        count = np.maximum(own["joint_resolution"] * units, 1e-9)
        return np.rint(readings / count) * count

    def imu(self, started: np.ndarray) -> np.ndarray:
        """(N, 6) acceleration and spin in the tool's frame. Where not `started` (N,), the arm is still at rest."""
        environment, own = self._environment, self._environment.dynamics
        wander, noise = self._rng.normal(size=(2, *self._bias.shape)) * _IMU_SCALE
        self._bias += wander * own["imu_drift"] / np.sqrt(self._hz)
        rest = np.pad(-environment.world.model.opt.gravity @ environment.base_from_tool[:, :3, :3], ((0, 0), (0, 3)))
        true = np.where(started[:, None], environment.physics.data["sensordata"], rest)
        return true + self._bias + noise * own["imu_noise"]

    def frame_delays(self, which: np.ndarray) -> np.ndarray:
        """(n,) control steps until a frame that is taken now arrives, or -1 where it never does."""
        lost = self._rng.random(len(which)) < self._environment.dynamics["dropped_frames"][which, 0]
        return np.where(lost, -1, np.rint(self._lateness("camera", which))).astype(int)
