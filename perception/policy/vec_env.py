"""The environment as rsl_rl wants it, with the part seen through the encoder's measured errors."""

from typing import Any

import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from perception.policy.actor import Interface
from perception.robot.environment import Environment
from perception.robot.sight import SightNoise
from perception.runtime.belief import Belief


class NoisyReach(VecEnv):
    def __init__(
        self, world: Environment, interface: Interface, noise: SightNoise, poses: np.ndarray, rng: np.random.Generator
    ) -> None:
        """`poses` (P, 4, 4) are the `base_from_part` from which episodes are drawn."""
        self.world, self._interface, self._noise, self._poses, self._rng = world, interface, noise, poses, rng
        self.num_envs, self.num_actions = world.joints.shape
        self.max_episode_length, self.device, self.cfg = world.task.steps, "cpu", world.task
        self._belief = Belief(self.num_envs)
        self.final_distances: list[float] = []
        """Of the episodes that have ended since the list was last cleared."""
        self._reset(np.arange(self.num_envs))
        # Episodes end at different times, so that every batch holds all their phases.
        self.episode_length_buf = torch.from_numpy(rng.integers(world.task.steps, size=self.num_envs))
        self._look(np.arange(self.num_envs))

    def _reset(self, which: np.ndarray) -> None:
        self.world.reset(which, self._rng.choice(self._poses, len(which)), self._rng)
        self._belief.forget(which)

    def _look(self, which: np.ndarray) -> None:
        self._belief.offer(which, *self._noise.corrupt(self.world.base_from_part[which], self._rng))
        self._inputs = {k: torch.from_numpy(v) for k, v in self._belief.policy_inputs(self.world.joints).items()}

    def get_observations(self) -> TensorDict:
        truth = np.hstack([self.world.to_goal, self.world.distance[:, None], self.world.joint_speeds])
        groups = {"actor": self._interface.observe(**self._inputs), "privileged": torch.from_numpy(truth).float()}
        return TensorDict(groups, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        task = self.world.task
        targets = self._interface.targets(actions, self._inputs["confidence"], self._inputs["joint_positions"])
        reward = np.sum(list(self.world.step(targets.numpy()).values()), axis=0)
        self._belief.wait(1 / task.control_hz)
        self.episode_length_buf += 1
        done = self.episode_length_buf >= task.steps
        if done.any():
            self.final_distances += self.world.distance[done.numpy()].tolist()
            self._reset(np.flatnonzero(done.numpy()))
            self.episode_length_buf[done] = 0
        self._look(np.flatnonzero(self.episode_length_buf.numpy() % task.steps_per_frame == 0))
        return self.get_observations(), torch.from_numpy(reward).float(), done, {"time_outs": done}
