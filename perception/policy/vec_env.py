"""The episodes as rsl_rl wants them."""

from typing import Any

import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict

from perception.policy.actor import Interface
from perception.robot.envs.episodes import Episodes
from perception.robot.sim.dynamics import PARAMETERS


class TaskEnv(VecEnv):
    """The group `actor` is what the robot could know, and `privileged` is for the critic and the teacher alone."""

    def __init__(self, episodes: Episodes, interface: Interface, varied: list[str]) -> None:
        """`varied` names the dynamics that are among the privileged."""
        self.episodes, self._interface, self._varied = episodes, interface, varied
        task = episodes.environment.task
        self.num_envs, self.num_actions = episodes.environment.joints.shape
        self.max_episode_length, self.device, self.cfg = task.steps, "cpu", task
        self.episode_length_buf = torch.from_numpy(episodes.steps)
        self._past = torch.zeros(self.num_envs, interface.past_size)

    def restart(self, staggered: bool) -> None:
        self.episodes.restart(staggered)
        self.episodes.outcomes.clear()
        self._past = torch.zeros_like(self._past)

    @property
    def _inputs(self) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(value) for name, value in self.episodes.inputs.items()}

    def observe(self) -> torch.Tensor:
        return self._interface.observe(self._inputs, self._past)

    def get_observations(self) -> TensorDict:
        world = self.episodes.environment
        truth = [world.to_goal, world.distance[:, None], world.joint_speeds, *world.task.privileged_observations(world)]
        truth += [world.dynamics[it].mean(axis=1, keepdims=True) / PARAMETERS[it].widest[1] for it in self._varied]
        groups = {"actor": self.observe(), "privileged": torch.from_numpy(np.hstack(truth)).float()}
        return TensorDict(groups, [self.num_envs])

    def advance(self, actions: torch.Tensor) -> tuple[dict[str, np.ndarray], np.ndarray]:
        targets, self._past = self._interface.respond(actions, self._inputs, self._past)
        return self.episodes.advance(targets.numpy())

    def renew(self, over: np.ndarray) -> None:
        self._past[torch.from_numpy(over)] = 0
        self.episodes.renew(over)

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        rewards, over = self.advance(actions)
        self.renew(over)
        reward, done = torch.from_numpy(np.sum(list(rewards.values()), axis=0)).float(), torch.from_numpy(over)
        return self.get_observations(), reward, done, {"time_outs": done}
