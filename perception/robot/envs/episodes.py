"""Episode after episode in many cells, as a policy meets them: its inputs out, and its joint targets in."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from perception.robot.envs.environment import Environment
from perception.robot.envs.perception_noise import PoseObservations, PoseSource
from perception.robot.envs.sensors import Sensors
from perception.robot.sim.randomizer import Randomizer
from perception.runtime.control.held_pose import HeldPose

_START_POSES = 2048


class Outcome(NamedTuple):
    succeeded: bool
    miss: float
    """Metres by which the episode ended short of its goal."""


class Episodes:
    def __init__(
        self, environment: Environment, pose_source: PoseSource, randomizer: Randomizer, rng: np.random.Generator
    ) -> None:
        self.environment, self.pose_source, self.randomizer, self._rng = environment, pose_source, randomizer, rng
        count = environment.count
        self._poses = np.array([environment.workcell.place_part(rng) for _ in range(min(_START_POSES, 16 * count))])
        self._sensors, self._belief = Sensors(environment, rng), HeldPose(count, pose_source.feature_count)
        self.steps = np.zeros(count, int)
        """Taken in each episode so far."""
        self._ends, self._tests = np.zeros(count, int), np.full(count, -1)
        self._clock = 0
        self._underway: dict[int, list[tuple[np.ndarray, PoseObservations, np.ndarray]]] = defaultdict(list)
        self.outcomes: list[Outcome] = []
        """Of the episodes that have ended since the list was last cleared."""
        self.restart()

    def restart(self, staggered: bool = False) -> None:
        """With `staggered`, the first episodes are cut short at random, so that every batch holds all their phases."""
        self._begin(np.arange(self.environment.count))
        self._underway.clear()
        if staggered:
            self._ends = self._rng.integers(1, self._ends, endpoint=True)
        self.sense()

    def _begin(self, which: np.ndarray) -> None:
        environment = self.environment
        dynamics, self._tests[which] = self.randomizer.draw(len(which), len(environment.workcell.home), self._rng)
        environment.reset(which, self._rng.choice(self._poses, len(which)), dynamics)
        self._sensors.reset(which)
        self._belief.forget(which)
        self.steps[which], self._ends[which] = 0, environment.task.steps

    def sense(self) -> None:
        """Makes `inputs`, those of policy.onnx without its state."""
        environment, sensors = self.environment, self._sensors
        joints, due = sensors.joints(), np.flatnonzero(self.steps % environment.task.steps_per_frame == 0)
        delays = sensors.frame_delays(due)
        due, delays = due[delays >= 0], delays[delays >= 0]
        if len(due):
            believed = environment.workcell.base_from_mount(joints[due]) @ sensors.calibration[due]
            seen = self.pose_source.observe(environment, due, believed, self._rng)
            for delay in np.unique(delays):
                these = delays == delay
                some = PoseObservations(*(None if values is None else values[these] for values in seen))  # type: ignore[arg-type]
                self._underway[self._clock + delay].append((due[these], some, self.steps[due[these]] + delay))
        for which, (poses, confidence, features), steps in self._underway.pop(self._clock, []):
            self._belief.offer(which, poses, confidence * (self.steps[which] == steps), features)  # Not of a past one.
        self.inputs = self._belief.policy_inputs(joints)
        if environment.workcell.config.imu:
            self.inputs["imu"] = sensors.imu(self.steps > 0).astype(np.float32)

    def advance(self, joint_targets: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Returns the named rewards (N,), and which episodes (N,) are over. `renew` must follow."""
        self.environment.step(joint_targets)
        self._belief.wait(1 / self.environment.task.control_hz)
        self.steps += 1
        self._clock += 1
        return self.environment.task.rewards(self.environment), self.steps >= self._ends

    def renew(self, over: np.ndarray) -> None:
        environment, task = self.environment, self.environment.task
        if over.any():
            whole = over & (self.steps == task.steps)
            succeeded = task.succeeded(environment)[whole]
            self.outcomes += map(Outcome, succeeded.tolist(), task.miss(environment)[whole].tolist())
            self.randomizer.record(self._tests[whole], succeeded)
            self._begin(np.flatnonzero(over))
        self.sense()

    def step(self, joint_targets: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        rewards, over = self.advance(joint_targets)
        self.renew(over)
        return rewards, over
