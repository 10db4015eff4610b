"""One iteration at a time of rsl_rl's PPO and distillation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from rsl_rl.algorithms import PPO, Distillation
from rsl_rl.models import MLPModel
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict
from torch import Tensor, nn

from perception.policy.actor import make_actor
from perception.policy.config import PPOConfig
from perception.policy.distributed import DistributedContext
from perception.policy.vec_env import TaskEnv

_CRITIC_ONLY = 20  # Iterations. A new critic's advantages would undo what the actor knows.
_SKILLED_NOISE = 0.15  # Of an action, in an actor that imitates or has some skill.
_NOISE_IN_CONTACT = 0.02  # More knocks the part away between two frames, and the actor cannot know where to.
_IMITATION_RATE = 2e-3
_GUIDED = 0.3  # Share of the imitation over which the teacher lets go.
Adviser = Callable[[TensorDict], Tensor]


def _storage(
    kind: str, env: TaskEnv, config: PPOConfig, observations: TensorDict, team: DistributedContext
) -> RolloutStorage:
    return RolloutStorage(kind, env.num_envs, config.num_steps_per_env, observations, [env.num_actions], team.device)


class Reinforcement:
    """PPO with an asymmetric critic, for an actor that sees `groups`."""

    def __init__(
        self, env: TaskEnv, config: PPOConfig, groups: list[str], recurrent: bool, team: DistributedContext
    ) -> None:
        self._env, self._config, self._team, seen = env, config, team, env.get_observations()
        self.actor = make_actor(seen, groups, env.num_actions, config.hidden, recurrent)
        critic = MLPModel(seen, {"critic": ["actor", "privileged"]}, "critic", 1, config.hidden, obs_normalization=True)
        self.algorithm = PPO(
            self.actor,
            critic,
            _storage("rl", env, config, seen, team),
            num_learning_epochs=4,
            gamma=config.gamma,
            entropy_coef=config.entropy,
            learning_rate=config.learning_rate,
            device=team.device,
            multi_gpu_cfg=team.for_rsl_rl,
        )
        self.skilled = False
        if team.size > 1:
            self.algorithm.broadcast_parameters()

    def start_skilled(self) -> None:
        self.skilled = True
        with torch.no_grad():
            self.actor.distribution.std_param.fill_(_NOISE_IN_CONTACT if self._env.cfg.grasps else _SKILLED_NOISE)

    def iterate(self, done: int) -> None:
        algorithm, device = self.algorithm, self._team.device
        waits = self.skilled and done < _CRITIC_ONLY
        self.actor.requires_grad_(not waits)
        algorithm.schedule = "fixed" if waits else "adaptive"
        if self.skilled and done == _CRITIC_ONLY:
            algorithm.learning_rate = self._config.learning_rate / 20
        with torch.no_grad():
            seen = self._env.get_observations().to(device)
            for _ in range(self._config.num_steps_per_env):
                seen, reward, over, extras = self._env.step(algorithm.act(seen).cpu())
                seen = seen.to(device)
                algorithm.process_env_step(seen, reward.to(device), over.to(device), extras)
            algorithm.compute_returns(seen)
        algorithm.update()


class _Advice(nn.Module):
    """rsl_rl's teacher. The advice comes with the observation, so that a script can give it too."""

    def forward(self, seen: TensorDict) -> Tensor:
        return seen["advice"]

    def reset(self, *_: Any) -> None:
        pass


def script_adviser(env: TaskEnv, remembers: bool) -> Adviser:
    world = env.episodes.environment
    return lambda seen: torch.from_numpy(world.task.expert_actions(world, remembers)).float().to(seen["actor"].device)


class Imitation:
    """DAgger: the student acts, at first with help, and learns what the adviser would have done."""

    def __init__(
        self, env: TaskEnv, config: PPOConfig, student: Any, adviser: Adviser, length: int, team: DistributedContext
    ) -> None:
        self._env, self._config, self._adviser, self._length, self._team = env, config, adviser, length, team
        self._algorithm = Distillation(
            student,
            _Advice(),
            _storage("distillation", env, config, self._advised(env.get_observations()), team),
            num_learning_epochs=8 if student.is_recurrent else 4,
            gradient_length=4 if student.is_recurrent else 2,
            max_grad_norm=1.0,
            loss_type="huber",
            device=team.device,
            multi_gpu_cfg=team.for_rsl_rl,
        )

    @torch.no_grad()
    def _advised(self, seen: TensorDict) -> TensorDict:
        seen = seen.to(self._team.device)
        return seen.set("advice", self._adviser(seen).clamp(-1, 1))

    def iterate(self, done: int) -> None:
        algorithm, env, progress = self._algorithm, self._env, done / self._length
        algorithm.optimizer.param_groups[0]["lr"] = _IMITATION_RATE * (0.55 + 0.45 * np.cos(np.pi * progress)) ** 1.5
        guided = round(env.num_envs * max(0.0, 1 - progress / _GUIDED))
        with torch.no_grad():
            seen = self._advised(env.get_observations())
            for _ in range(self._config.num_steps_per_env):
                actions = algorithm.act(seen).clone()
                actions[:guided] = seen["advice"][:guided]
                following, reward, over, extras = env.step(actions.cpu())
                seen = self._advised(following)
                algorithm.process_env_step(seen, reward.to(actions.device), over.to(actions.device), extras)
        algorithm.update()
