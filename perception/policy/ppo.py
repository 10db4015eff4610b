"""rsl_rl's PPO, one iteration at a time."""

import torch
from rsl_rl.algorithms import PPO
from rsl_rl.models import MLPModel
from rsl_rl.storage import RolloutStorage

from perception.policy.actor import make_actor
from perception.policy.config import PPOConfig
from perception.policy.distributed import DistributedContext
from perception.policy.logs import UpdateMetrics
from perception.policy.vec_env import TaskEnv

_LEARNING_EPOCHS = 4

# The rest are for an actor that is pretrained, by imitation or as an earlier policy.
_MAX_CRITIC_WARM_UP = 20  # Iterations with the actor frozen: a new critic's advantages would undo what it knows.
_LEARNING_RATE_DIVISOR = 20  # Of the config's rate, when the actor starts to learn.
_PRETRAINED_ACTION_STD = 0.15
_PRETRAINED_CONTACT_ACTION_STD = 0.02  # More knocks the part away between two frames, where the actor cannot see it.


def default_critic_warm_up(num_iterations: int) -> int:
    """The iterations for which a pretrained actor is frozen. However short a training is, it leaves the actor half."""
    return min(_MAX_CRITIC_WARM_UP, num_iterations // 2)


class PPOTrainer:
    """PPO for an actor that reads `obs_groups`, with an asymmetric critic that also reads privileged observations."""

    def __init__(
        self, env: TaskEnv, config: PPOConfig, obs_groups: list[str], recurrent: bool, context: DistributedContext
    ) -> None:
        self._env = env
        self._config = config
        self._num_steps_per_env = config.num_steps_per_env
        self._device = context.device
        self._is_pretrained = False
        self.critic_warm_up = _MAX_CRITIC_WARM_UP
        """The iterations for which the actor is frozen, if it is pretrained."""

        observations = env.get_observations()
        self.actor = make_actor(observations, obs_groups, env.num_actions, config.hidden, recurrent)
        critic = MLPModel(
            observations, {"critic": ["actor", "privileged"]}, "critic", 1, config.hidden, obs_normalization=True
        )
        storage = RolloutStorage(
            "rl", env.num_envs, config.num_steps_per_env, observations, [env.num_actions], context.device
        )
        self.algorithm = PPO(
            self.actor,
            critic,
            storage,
            num_learning_epochs=_LEARNING_EPOCHS,
            gamma=config.gamma,
            entropy_coef=config.entropy,
            learning_rate=config.learning_rate,
            device=context.device,
            multi_gpu_cfg=context.multi_gpu_cfg,
        )
        if context.is_distributed:
            self.algorithm.broadcast_parameters()

    def mark_pretrained(self) -> None:
        """Makes PPO fine-tune the actor: with little action noise, and only once the critic has warmed up."""
        self._is_pretrained = True
        action_std = _PRETRAINED_CONTACT_ACTION_STD if self._env.task.touches_part else _PRETRAINED_ACTION_STD
        with torch.no_grad():
            self.actor.distribution.std_param.fill_(action_std)

    def switch_environment(self, env: TaskEnv, num_steps_per_env: int) -> None:
        """Goes on in another environment with the same observations. The critic needs no second warm-up."""
        self._env = env
        self._num_steps_per_env = num_steps_per_env
        self.critic_warm_up = 0
        self.algorithm.storage = RolloutStorage(
            "rl", env.num_envs, num_steps_per_env, env.get_observations(), [env.num_actions], self._device
        )

    def run_iteration(self, iteration: int) -> UpdateMetrics:
        """Collects one rollout and learns from it. `iteration` counts from 0."""
        self._apply_schedule(iteration)
        self._collect_rollout()
        losses, statistics = self.algorithm.update()
        return UpdateMetrics(losses, statistics | {"Model/kl": self._kl_of_last_update()})

    @torch.no_grad()
    def _kl_of_last_update(self) -> float:
        """The mean KL divergence from the actor that collected the rollout to the present one.

        rsl_rl adapts its learning rate by this, but does not report it.
        """
        storage = self.algorithm.storage
        batches = storage.recurrent_mini_batch_generator if self.actor.is_recurrent else storage.mini_batch_generator
        # Logging must not change the training's random stream.
        with torch.random.fork_rng(devices=[] if self._device == "cpu" else [self._device]):
            batch = next(batches(1, 1))
            self.actor(batch.observations, batch.masks, batch.hidden_states[0], stochastic_output=True)
        kl = self.actor.get_kl_divergence(batch.old_distribution_params, self.actor.output_distribution_params)
        return float(kl.mean())

    def _apply_schedule(self, iteration: int) -> None:
        is_warming_up = self._is_pretrained and iteration < self.critic_warm_up
        self.actor.requires_grad_(not is_warming_up)
        self.algorithm.schedule = "fixed" if is_warming_up else "adaptive"
        if self._is_pretrained and iteration == self.critic_warm_up:
            self.algorithm.learning_rate = self._config.learning_rate / _LEARNING_RATE_DIVISOR

    @torch.no_grad()
    def _collect_rollout(self) -> None:
        observations = self._env.get_observations().to(self._device)
        for _ in range(self._num_steps_per_env):
            actions = self.algorithm.act(observations)
            observations, rewards, dones, extras = self._env.step(actions.cpu())
            observations = observations.to(self._device)
            self.algorithm.process_env_step(observations, rewards.to(self._device), dones.to(self._device), extras)
        self.algorithm.compute_returns(observations)
