"""The episode loop of many environments as a policy meets it: observations come out, and joint targets go in.

In array shapes, N is the number of environments and J the number of driven joints.
"""

from typing import NamedTuple

import numpy as np

from perception.robot.envs.environment import Environment
from perception.robot.envs.perception_noise import PoseObservations, PoseSource
from perception.robot.envs.sensors import DROPPED, Sensors
from perception.robot.sim.delay import DelayLine
from perception.robot.sim.randomizer import NO_BOUND, Randomizer
from perception.runtime.control.held_pose import HeldPose

# The part's start poses are drawn from a pool that is sampled once.
_PART_POSES_PER_ENV = 16
_MAX_PART_POSES = 2048


class Outcome(NamedTuple):
    """How an episode ended."""

    succeeded: bool
    miss: float
    """Metres by which it ended short of its goal."""


class _DelayedObservations(NamedTuple):
    """Pose observations that are on their way from the camera to the policy."""

    env_ids: np.ndarray
    """(n,)"""
    observations: PoseObservations
    arrival_steps: np.ndarray
    """(n,) the step of its episode at which each is due."""


class EpisodeLoop:
    """Adds sensors, dynamics randomization and automatic resets to an `Environment`.

    A subclass adds the camera, and ends its constructor with `restart`. With `part_poses` (B, 4, 4), episodes take
    these `base_from_part` in turn.
    """

    inputs: dict[str, np.ndarray]
    """The present inputs of policy.onnx by name, (N, ...) each, without its `state`."""

    def __init__(
        self,
        environment: Environment,
        randomizer: Randomizer,
        rng: np.random.Generator,
        part_poses: np.ndarray | None = None,
    ) -> None:
        self.environment = environment
        self.randomizer = randomizer
        self._rng = rng
        num_envs = environment.num_envs

        self._takes_poses_in_turn = part_poses is not None
        if part_poses is None:
            pool_size = min(_MAX_PART_POSES, _PART_POSES_PER_ENV * num_envs)
            part_poses = np.array([environment.workcell.place_part(rng) for _ in range(pool_size)])
        self._part_poses = part_poses
        self._sensors = Sensors(environment, rng)

        self.steps = np.zeros(num_envs, int)
        """(N,) the control steps taken so far in each episode."""
        self.episode_numbers = np.full(num_envs, -1)
        """(N,) each episode's place in the order in which they began, from 0 at the last `restart`."""
        self._episode_lengths = np.zeros(num_envs, int)
        self._tested_bound_ids = np.full(num_envs, NO_BOUND)
        self.outcomes: list[Outcome] = []
        """Of the full-length episodes that have ended since the caller last cleared this list."""

    def restart(self, staggered: bool = False) -> None:
        """Begins a new episode in every environment.

        With `staggered`, these first episodes are cut short at random, so that later batches hold all phases of one.
        """
        self.episode_numbers[:] = -1
        self._reset(np.arange(self.environment.num_envs))
        self._discard_frames()
        if staggered:
            self._episode_lengths = self._rng.integers(1, self._episode_lengths, endpoint=True)
        self.sense()

    def step(self, joint_targets: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Takes a whole control step: `advance`, whose result it returns, and then `reset_done`."""
        rewards, dones = self.advance(joint_targets)
        self.reset_done(dones)
        return rewards, dones

    def advance(self, joint_targets: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Simulates one control period towards the `joint_targets` (N, J). `reset_done` must follow.

        Returns the reward terms (N,) by name, and whether (N,) each episode is done.
        """
        environment = self.environment
        environment.step(joint_targets)
        self._wait()
        self.steps += 1
        return environment.rewards(), self.steps >= self._episode_lengths

    def reset_done(self, dones: np.ndarray) -> None:
        """Records and resets the episodes that are done (N,), and then reads the sensors of all environments."""
        if dones.any():
            self._record_outcomes(dones)
            self._reset(np.flatnonzero(dones))
        self.sense()

    def sense(self) -> None:
        """Reads the sensors, and updates `inputs`."""
        raise NotImplementedError

    def _wait(self) -> None:
        """Lets one control period pass for the camera."""
        raise NotImplementedError

    def _begin_episodes(self, env_ids: np.ndarray) -> None:
        """Tells the camera that new episodes have begun in the environments `env_ids` (n,)."""
        raise NotImplementedError

    def _discard_frames(self) -> None:
        """Forgets all the frames that are on their way."""
        raise NotImplementedError

    @property
    def sensor_readings(self) -> dict[str, np.ndarray]:
        """Those of `inputs` that are neither the joints' positions nor from a camera."""
        return {name: self.inputs[name] for name in self.environment.workcell.sensor_sizes}

    def _reset(self, env_ids: np.ndarray) -> None:
        environment = self.environment
        dynamics, bound_ids = self.randomizer.draw(len(env_ids), len(environment.workcell.home), self._rng)
        self.episode_numbers[env_ids] = self.episode_numbers.max() + 1 + np.arange(len(env_ids))
        if self._takes_poses_in_turn:
            base_from_part = self._part_poses[self.episode_numbers[env_ids] % len(self._part_poses)]
        else:
            base_from_part = self._rng.choice(self._part_poses, len(env_ids))
        environment.reset(env_ids, base_from_part, dynamics)
        self._sensors.reset(env_ids)
        self._begin_episodes(env_ids)
        self._tested_bound_ids[env_ids] = bound_ids
        self._episode_lengths[env_ids] = environment.task.steps
        self.steps[env_ids] = 0

    def _record_outcomes(self, dones: np.ndarray) -> None:
        task = self.environment.task
        # An episode that a staggered start cut short says nothing of the policy.
        completed = dones & (self.steps == task.steps)
        succeeded = self.environment.succeeded()[completed]
        misses = self.environment.miss()[completed]
        for success, miss in zip(succeeded.tolist(), misses.tolist(), strict=True):
            self.outcomes.append(Outcome(success, miss))
        self.randomizer.record(self._tested_bound_ids[completed], succeeded)


class Episodes(EpisodeLoop):
    """The episodes of a policy that reads the part's pose, which the camera's delay makes late."""

    def __init__(
        self, environment: Environment, pose_source: PoseSource, randomizer: Randomizer, rng: np.random.Generator
    ) -> None:
        super().__init__(environment, randomizer, rng)
        self.pose_source = pose_source
        self._held_pose = HeldPose(environment.num_envs, pose_source.feature_count)
        self._camera_delay: DelayLine[_DelayedObservations] = DelayLine()
        self.restart()

    def sense(self) -> None:
        joint_readings = self._sensors.joints()
        self._capture_frames(joint_readings)
        self._deliver_frames()
        self.inputs = self._held_pose.policy_inputs(joint_readings) | self._sensors.readings(self.steps > 0)

    def _wait(self) -> None:
        self._held_pose.wait(1 / self.environment.task.control_hz)
        self._camera_delay.advance()

    def _begin_episodes(self, env_ids: np.ndarray) -> None:
        self._held_pose.forget(env_ids)

    def _discard_frames(self) -> None:
        self._camera_delay.clear()

    def _capture_frames(self, joint_readings: np.ndarray) -> None:
        """Observes the part in the environments whose camera takes a frame now, and sends the results on their way."""
        environment = self.environment
        env_ids = np.flatnonzero(self.steps % environment.task.steps_per_frame == 0)
        delays = self._sensors.frame_delays(env_ids)
        will_arrive = delays != DROPPED
        env_ids = env_ids[will_arrive]
        delays = delays[will_arrive]
        if len(env_ids) == 0:
            return

        base_from_mount = environment.workcell.base_from_mount(joint_readings[env_ids])
        base_from_camera = base_from_mount @ self._sensors.calibration[env_ids]
        observations = self.pose_source.observe(environment, env_ids, base_from_camera, self._rng)
        for delay in np.unique(delays).tolist():
            has_delay = delays == delay
            delayed_ids = env_ids[has_delay]
            arrival_steps = self.steps[delayed_ids] + delay
            delayed = _DelayedObservations(delayed_ids, observations.select(has_delay), arrival_steps)
            self._camera_delay.send(delayed, delay)

    def _deliver_frames(self) -> None:
        """Offers the observations that arrive at this step to the held pose."""
        for env_ids, observations, arrival_steps in self._camera_delay.receive():
            # A frame that was taken before a reset shows the last episode's part, so it counts as a miss.
            is_same_episode = self.steps[env_ids] == arrival_steps
            confidence = observations.confidence * is_same_episode
            self._held_pose.update(env_ids, observations.base_from_part, confidence, observations.features)
