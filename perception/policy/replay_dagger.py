"""DAgger on rendered frames. They are costly, so every labelled step is kept and learned from many times."""

import numpy as np
import torch
from rsl_rl.models import MLPModel
from tensordict import TensorDict
from torch import Tensor, nn

from perception.policy.checkpoint import StoredReplay
from perception.policy.dagger import Expert
from perception.policy.distributed import DistributedContext
from perception.policy.logs import UpdateMetrics
from perception.policy.vec_env import TaskEnv

_INITIAL_LEARNING_RATE = 5e-4
_UPDATES = 100  # In each iteration.
_BATCH_SIZE = 256  # Of each kind of step.
_MAX_STEPS = 200_000  # Of each kind. Beyond it, the oldest are dropped.


class ReplayBuffer:
    """The steps of one environment, each an observation followed by the expert's action."""

    def __init__(self, env: TaskEnv, expert: Expert, num_steps_per_env: int, device: str) -> None:
        self.env = env
        self._expert = expert
        self._num_steps_per_env = num_steps_per_env
        self._device = device
        self.steps = torch.zeros(0, env.actor_observation().shape[1] + env.num_actions, device=device)

    @torch.no_grad()
    def collect(self, student: MLPModel) -> None:
        """Lets the student act, and adds what the expert would have done."""
        steps = [self.steps]
        observations = self.env.get_observations().to(self._device)
        for _ in range(self._num_steps_per_env):
            steps.append(torch.cat([observations["actor"], self._expert(observations).clamp(-1, 1)], dim=1))
            actions = student(observations, stochastic_output=True)
            observations = self.env.step(actions.cpu())[0].to(self._device)
        self.steps = torch.cat(steps)[-_MAX_STEPS:]

    def loss(self, student: MLPModel) -> Tensor:
        """The student's imitation loss on a random batch."""
        batch = self.steps[torch.randint(len(self.steps), (_BATCH_SIZE,))]
        observations = TensorDict({"actor": batch[:, : -self.env.num_actions]}, [_BATCH_SIZE])
        return nn.functional.huber_loss(student(observations), batch[:, -self.env.num_actions :])


class ReplayDAggerTrainer:
    """Half of each batch is rendered steps. The other half is from the perception noise model, against overfitting."""

    def __init__(
        self,
        student: MLPModel,
        rendered: ReplayBuffer,
        unrendered: ReplayBuffer,
        num_iterations: int,
        context: DistributedContext,
    ) -> None:
        self._student = student
        self._num_iterations = num_iterations
        self._context = context
        self._rendered = rendered
        self._unrendered = unrendered
        self._unrendered.env.restart(staggered=True)
        self._optimizer = torch.optim.Adam(student.mlp.parameters())

    def state(self) -> StoredReplay:
        """The other steps are not stored, since new ones are cheap."""
        return {"steps": self._rendered.steps.half().cpu(), "optimizer": self._optimizer.state_dict()}

    def resume(self, state: StoredReplay) -> None:
        self._rendered.steps = state["steps"].float().to(self._context.device)
        self._optimizer.load_state_dict(state["optimizer"])

    def run_iteration(self, iteration: int) -> UpdateMetrics:
        """Collects one rollout in each environment, and learns from all so far. `iteration` counts from 0."""
        self._rendered.collect(self._student)
        self._unrendered.collect(self._student)
        self._unrendered.env.episodes.outcomes.clear()
        learning_rate = _INITIAL_LEARNING_RATE * (0.52 + 0.48 * np.cos(np.pi * iteration / self._num_iterations))
        self._optimizer.param_groups[0]["lr"] = float(learning_rate)

        self._student.requires_grad_(True)
        rendered_loss, unrendered_loss = np.mean([self._update() for _ in range(_UPDATES)], axis=0).tolist()
        return UpdateMetrics(
            {"behavior": rendered_loss, "behavior_unrendered": unrendered_loss},
            {
                "Optimizer/learning_rate": float(learning_rate),
                "Model/mean_policy_std": self._student.output_std.mean().item(),
            },
        )

    def _update(self) -> list[float]:
        """Takes one gradient step, and returns the losses on rendered and on unrendered steps."""
        losses = torch.stack([self._rendered.loss(self._student), self._unrendered.loss(self._student)])
        self._optimizer.zero_grad()
        losses.mean().backward()
        parameters = list(self._student.mlp.parameters())
        if self._context.is_distributed:
            for parameter in parameters:
                torch.distributed.all_reduce(parameter.grad)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        self._optimizer.step()
        return losses.tolist()
