"""Simulated episodes of an exported policy, run through the same `Controller` as on the robot."""

from collections.abc import Callable

import numpy as np

from perception.evaluate.stored_policy import StoredPolicy
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.sensors import Sensors, joint_state
from perception.robot.sim.delay import DelayLine
from perception.runtime.control.controller import Controller, PoseObservation

Observe = Callable[[int, dict[str, float]], PoseObservation]
"""Gives a camera frame's pose observation, from the frame's index in its episode and the joint readings by name."""

_ENV_IDS = np.array([0])  # There is only one environment.


class RolloutRunner:
    """One simulated robot, whose dynamics and sensors are randomized as they were in the policy's training."""

    def __init__(self, policy: StoredPolicy, controller: Controller, rng: np.random.Generator) -> None:
        self.environment = policy.environment(1, rng)
        self.controller = controller
        self._sensors = Sensors(self.environment, rng)
        self._randomizer = policy.randomizer()
        self._rng = rng

    def run(
        self, base_from_part: np.ndarray, observe: Observe, on_step: Callable[[int], None] | None = None
    ) -> Outcome:
        """Runs one episode with the part at `base_from_part` (4, 4).

        `observe` is called for every camera frame, even one that is then dropped. `on_step` is called with the index
        of each control step, just before the policy acts.
        """
        task = self.environment.task
        joint_names = self.environment.workcell.arm.joint_names
        camera_latency: DelayLine[PoseObservation] = DelayLine()
        self._reset(base_from_part)

        for step in range(task.steps):
            positions = self._sensors.joints()[0]
            joints = dict(zip(joint_names, positions.tolist(), strict=True))
            if step % task.steps_per_frame == 0:
                observation = observe(step // task.steps_per_frame, joints)
                delay = int(self._sensors.frame_delays(_ENV_IDS)[0])
                if delay >= 0:  # A negative delay marks a dropped frame.
                    camera_latency.send(observation, delay)
            for observation in camera_latency.receive():
                self.controller.update_held_pose(observation)
            if on_step:
                on_step(step)

            state = joint_state(joint_names, positions, self._sensors.readings(np.array([step > 0])), 0)
            targets = self.controller.act(joints, state.imu, state.loads, state.ranges)
            self.environment.step(np.array([[targets[name] for name in joint_names]]))
            camera_latency.advance()

        succeeded = bool(self.environment.succeeded()[0])
        return Outcome(succeeded, float(self.environment.miss()[0]))

    def _reset(self, base_from_part: np.ndarray) -> None:
        joint_count = len(self.environment.workcell.arm.joint_names)
        dynamics, _ = self._randomizer.draw(1, joint_count, self._rng)
        self.environment.reset(_ENV_IDS, base_from_part[None], dynamics)
        self._sensors.reset(_ENV_IDS)
        self.controller.reset()
        # The controller gets this episode's hand-eye calibration, with its sampled error.
        self.controller.calibration = self._sensors.calibration[0]
