"""What the robot's sensors report of an environment: delayed, noisy and slightly miscalibrated.

In array shapes, N is the number of environments and J the number of driven joints.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from perception.robot.config import MAX_DELAY
from perception.robot.envs.environment import Environment
from perception.robot.envs.scanner import Scanner
from perception.robot.sim.world import random_directions
from perception.runtime.drivers.base import JointState

DROPPED = -1
"""The delay of a frame that never arrives."""

# The IMU's parameters are given for the gyroscope. The accelerometer, whose three channels come first, has ten times.
_IMU_CHANNEL_SCALES = np.repeat([10.0, 1.0], 3)


def joint_state(
    names: Sequence[str], joints: np.ndarray, readings: Mapping[str, np.ndarray], env_id: int
) -> JointState:
    """One environment's joint readings (J,), and its row of `Sensors.readings`, as a driver would give them."""
    values = {name: batch[env_id].tolist() for name, batch in readings.items()}
    return JointState(
        positions=dict(zip(names, joints.tolist(), strict=True)),
        loads=dict(zip(names, values.get("loads", []), strict=False)),
        imu=values.get("imu"),
        ranges=values.get("ranges"),
    )


class Sensors:
    """The joint encoders, the other sensors, and the camera's timing and calibration, with each episode's errors."""

    def __init__(self, environment: Environment, rng: np.random.Generator) -> None:
        self._environment = environment
        self._rng = rng
        self._control_hz = environment.task.control_hz
        num_envs = environment.num_envs

        history_length = math.ceil(MAX_DELAY * self._control_hz) + 2
        self._joint_history = np.zeros((history_length, *environment.joints.shape))  # A ring buffer.
        self._step = 0
        self._imu_bias = np.zeros((num_envs, 6))
        self._config = environment.workcell.config.sensors
        self._scanner = self._config.scanner and Scanner(environment.workcell, self._config.scanner)
        # From -1 to 1, as fractions of the config's largest errors.
        self._load_errors = np.zeros((3, *environment.joints.shape))
        self._range_errors = np.zeros((3, num_envs, 1))
        self.calibration = np.tile(np.eye(4), (num_envs, 1, 1))
        """(N, 4, 4) `mount_from_camera` as the robot has it, with the episode's hand-eye error."""
        self.reset(np.arange(num_envs))

    def reset(self, env_ids: np.ndarray) -> None:
        """Begins new episodes in the environments `env_ids` (n,). Call it after `Environment.reset`."""
        environment = self._environment
        dynamics = environment.dynamics
        count = len(env_ids)
        self._joint_history[:, env_ids] = environment.joints[env_ids]
        unit_bias = self._rng.normal(size=(count, 6))
        self._imu_bias[env_ids] = unit_bias * dynamics["imu_drift"][env_ids] * _IMU_CHANNEL_SCALES

        translation_directions, rotation_axes = random_directions((2, count), self._rng)
        errors = np.tile(np.eye(4), (count, 1, 1))
        errors[:, :3, :3] = Rotation.from_rotvec(rotation_axes * dynamics["hand_eye_turn"][env_ids]).as_matrix()
        errors[:, :3, 3] = translation_directions * dynamics["hand_eye_shift"][env_ids]
        self.calibration[env_ids] = environment.workcell.mount_from_camera @ errors

        if self._config.loads:
            self._load_errors[:, env_ids] = self._rng.uniform(-1, 1, (3, count, environment.joints.shape[1]))
        if self._scanner:
            self._range_errors[:, env_ids] = self._rng.uniform(-1, 1, (3, count, 1))

    def joints(self) -> np.ndarray:
        """The joint readings (N, J): delayed, noisy and quantized. Call it once for each control step."""
        environment = self._environment
        dynamics = environment.dynamics
        units = environment.workcell.arm.units
        self._step += 1
        # The encoders are on the motors, so they do not show the backlash.
        motor_positions = environment.joints + environment.servos.backlash_offset
        self._joint_history[self._step % len(self._joint_history)] = motor_positions

        delays = self._sample_delays(dynamics["joint_delay"], dynamics["joint_jitter"])
        readings = self._past_joints(delays)
        readings += self._rng.normal(size=readings.shape) * dynamics["joint_noise"] * units
        resolution = np.maximum(dynamics["joint_resolution"] * units, 1e-9)
        return np.rint(readings / resolution) * resolution

    def readings(self, started: np.ndarray) -> dict[str, np.ndarray]:
        """(N, size) float32 for each of the workcell's `sensor_sizes`. `started` is as for `imu`."""
        readers = {"imu": lambda: self.imu(started), "loads": self._loads, "ranges": self._ranges}
        return {name: readers[name]().astype(np.float32) for name in self._environment.workcell.sensor_sizes}

    def _loads(self) -> np.ndarray:
        gain_errors, biases, deviations = self._load_errors
        loads = self._environment.servos.relative_torques() * (1 + self._config.load_gain_error * gain_errors)
        return loads + self._config.load_noise * (biases + deviations * self._rng.normal(size=loads.shape))

    def _ranges(self) -> np.ndarray:
        config = self._config.scanner
        assert config and self._scanner
        miss_levels, biases, deviations = self._range_errors
        ranges = self._scanner.ranges(self._environment)
        ranges += config.noise * (biases + deviations * self._rng.normal(size=ranges.shape))
        return np.where(self._rng.random(ranges.shape) < config.miss_prob * np.abs(miss_levels), np.inf, ranges)

    def imu(self, started: np.ndarray) -> np.ndarray:
        """The acceleration in m/s^2 and the angular velocity in rad/s (N, 6), in the tool's frame.

        `started` (N,) says whether each episode has taken a step. Where it has not, MuJoCo has no reading yet, and the
        arm is taken to be at rest.
        """
        environment = self._environment
        dynamics = environment.dynamics
        drift, noise = self._rng.normal(size=(2, *self._imu_bias.shape)) * _IMU_CHANNEL_SCALES
        self._imu_bias += drift * dynamics["imu_drift"] / np.sqrt(self._control_hz)

        at_rest = np.zeros_like(self._imu_bias)
        at_rest[:, :3] = -environment.world.model.opt.gravity @ environment.base_from_tool[:, :3, :3]
        true_values = np.where(started[:, None], environment.physics.data["sensordata"], at_rest)
        return true_values + self._imu_bias + noise * dynamics["imu_noise"]

    def frame_delays(self, env_ids: np.ndarray) -> np.ndarray:
        """The control steps (n,) until a frame that is taken now in each of `env_ids` (n,) arrives, or DROPPED."""
        dynamics = self._environment.dynamics
        is_dropped = self._rng.random(len(env_ids)) < dynamics["dropped_frames"][env_ids, 0]
        delays = self._sample_delays(dynamics["camera_delay"][env_ids], dynamics["camera_jitter"][env_ids])
        return np.where(is_dropped, DROPPED, np.rint(delays)).astype(int)

    def _sample_delays(self, mean: np.ndarray, jitter: np.ndarray) -> np.ndarray:
        """Delays (n,) in fractional control steps, for a `mean` (n, 1) and a `jitter` (n, 1) in seconds."""
        seconds = mean[:, 0] + jitter[:, 0] * self._rng.uniform(-1, 1, len(mean))
        return seconds.clip(min=0) * self._control_hz

    def _past_joints(self, delays: np.ndarray) -> np.ndarray:
        """The motor positions (N, J) as they were `delays` (N,) control steps ago, interpolated linearly."""
        history_length = len(self._joint_history)
        fractions, whole_steps = np.modf(delays.clip(0, history_length - 2))
        later_step = self._step - whole_steps.astype(int)
        env_ids = np.arange(len(delays))
        later = self._joint_history[later_step % history_length, env_ids]
        earlier = self._joint_history[(later_step - 1) % history_length, env_ids]
        return later + (earlier - later) * fractions[:, None]
