"""DAgger on rsl_rl's distillation, one iteration at a time."""

from collections.abc import Callable

import numpy as np
import torch
from rsl_rl.algorithms import Distillation
from rsl_rl.models import MLPModel
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict
from torch import Tensor, nn

from perception.policy.config import PPOConfig
from perception.policy.distributed import DistributedContext
from perception.policy.logs import UpdateMetrics
from perception.policy.vec_env import TaskEnv

_INITIAL_LEARNING_RATE = 2e-3
_EXPERT_DRIVEN_FRACTION = 0.3  # Of the iterations, over which the environments that the expert drives fall to none.
_EXPERT_ACTIONS = "expert_actions"  # The observation group that carries the labels.

Expert = Callable[[TensorDict], Tensor]
"""From the observations of every environment to the actions (num_envs, num_actions) that the student should take."""


def scripted_expert(env: TaskEnv, student_has_memory: bool) -> Expert:
    """The task's script, which reads the simulator's true state.

    It compensates for the delay of its commands only for a student with memory, since no other could imitate that.
    """

    def expert(observations: TensorDict) -> Tensor:
        actions = env.episodes.environment.expert_actions(student_has_memory)
        return torch.from_numpy(actions).float().to(observations["actor"].device)

    return expert


class _PrecomputedTeacher(nn.Module):
    """The teacher model that rsl_rl asks for. It reads its actions from the observations, so a script can give them."""

    def forward(self, observations: TensorDict) -> Tensor:
        return observations[_EXPERT_ACTIONS]

    def reset(self, *_: object) -> None:
        """rsl_rl calls this to clear a recurrent teacher's state, and there is none."""


class DAggerTrainer:
    """The student acts, and learns what the expert would have done. At first the expert drives some environments."""

    def __init__(
        self,
        env: TaskEnv,
        config: PPOConfig,
        student: MLPModel,
        expert: Expert,
        num_iterations: int,
        context: DistributedContext,
    ) -> None:
        self._env = env
        self._num_steps_per_env = config.num_steps_per_env
        self._expert = expert
        self._num_iterations = num_iterations
        self._device = context.device

        observations = self._with_expert_actions(env.get_observations())
        storage = RolloutStorage(
            "distillation", env.num_envs, config.num_steps_per_env, observations, [env.num_actions], context.device
        )
        self._algorithm = Distillation(
            student,
            _PrecomputedTeacher(),
            storage,
            num_learning_epochs=8 if student.is_recurrent else 4,
            gradient_length=4 if student.is_recurrent else 2,
            max_grad_norm=1.0,
            loss_type="huber",
            device=context.device,
            multi_gpu_cfg=context.multi_gpu_cfg,
        )

    def run_iteration(self, iteration: int) -> UpdateMetrics:
        """Collects one rollout and learns from it. `iteration` counts from 0."""
        progress = iteration / self._num_iterations
        self._set_learning_rate(progress)
        expert_fraction = max(0.0, 1 - progress / _EXPERT_DRIVEN_FRACTION)
        self._collect_rollout(num_expert_envs=round(self._env.num_envs * expert_fraction))
        losses, statistics = self._algorithm.update()
        return UpdateMetrics(losses, statistics)

    def _set_learning_rate(self, progress: float) -> None:
        """A cosine decay, to 3% of the initial rate as `progress` goes from 0 to 1."""
        learning_rate = _INITIAL_LEARNING_RATE * (0.55 + 0.45 * np.cos(np.pi * progress)) ** 1.5
        self._algorithm.optimizer.param_groups[0]["lr"] = learning_rate
        self._algorithm.learning_rate = learning_rate  # What rsl_rl reports.

    @torch.no_grad()
    def _collect_rollout(self, num_expert_envs: int) -> None:
        observations = self._with_expert_actions(self._env.get_observations())
        for _ in range(self._num_steps_per_env):
            actions = self._algorithm.act(observations).clone()
            actions[:num_expert_envs] = observations[_EXPERT_ACTIONS][:num_expert_envs]
            observations, rewards, dones, extras = self._env.step(actions.cpu())
            observations = self._with_expert_actions(observations)
            self._algorithm.process_env_step(observations, rewards.to(self._device), dones.to(self._device), extras)

    @torch.no_grad()
    def _with_expert_actions(self, observations: TensorDict) -> TensorDict:
        observations = observations.to(self._device)
        return observations.set(_EXPERT_ACTIONS, self._expert(observations).clamp(-1, 1))
