"""The simulated episodes behind rsl_rl's environment interface. In shapes, N is `num_envs` and J the joints."""

from collections import deque

import numpy as np
import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from perception.policy.interface import ArmInterface
from perception.policy.sensor_dropout import SensorDropout
from perception.policy.videos import RecordedEpisode, RecordedStep
from perception.robot.envs.episodes import EpisodeLoop, Outcome
from perception.robot.envs.workcell_state import poses_of
from perception.robot.sim.dynamics import PARAMETERS
from perception.robot.tasks.state import TaskState

_MAX_LOGGED_STEPS = 10_000  # So that a trainer which never asks for the mean rewards does not fill the memory.


class TaskEnv(VecEnv):
    """An environment with two observation groups.

    `actor` is what the real robot could know. `privileged` is the simulator's true state, for the critic and the
    teacher alone. It includes the dynamics parameters that `randomized_parameters` names.
    """

    def __init__(
        self,
        episodes: EpisodeLoop,
        interface: ArmInterface,
        randomized_parameters: list[str],
        dropout: SensorDropout | None = None,
    ) -> None:
        self._dropout = dropout
        self.episodes = episodes
        self.task = episodes.environment.task
        self._interface = interface
        self._randomized_parameters = randomized_parameters

        # rsl_rl's VecEnv asks for these.
        self.num_envs, self.num_actions = episodes.environment.joints.shape
        self.max_episode_length = self.task.steps
        self.episode_length_buf = torch.from_numpy(episodes.steps)
        self.device = "cpu"
        self.cfg = self.task

        self._history = torch.zeros(self.num_envs, interface.history_size)
        self._mean_rewards: deque[dict[str, float]] = deque(maxlen=_MAX_LOGGED_STEPS)
        self._recorded_steps: list[RecordedStep] = []
        self.last_episode: RecordedEpisode | None = None
        """The first environment's last whole episode since the restart."""

    def restart(self, staggered: bool) -> None:
        """Starts a new episode everywhere. With `staggered`, these first episodes are cut short at random."""
        self.episodes.restart(staggered)
        self.episodes.outcomes.clear()
        if self._dropout:
            self._dropout.reset(np.ones(self.num_envs, bool))
        self._history = torch.zeros_like(self._history)
        self._mean_rewards.clear()
        self._recorded_steps = []
        self.last_episode = None

    def take_mean_rewards(self) -> dict[str, float]:
        """Returns each reward term's mean over all environments and the steps since the last call."""
        steps = list(self._mean_rewards)
        self._mean_rewards.clear()
        return {name: float(np.mean([step[name] for step in steps])) for name in steps[0]}

    def policy_inputs(self) -> dict[str, Tensor]:
        """Returns the present inputs of policy.onnx, by name, without its state."""
        inputs = self._sensed_inputs()
        return self._dropout(inputs) if self._dropout else inputs

    def _sensed_inputs(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(value) for name, value in self.episodes.inputs.items()}

    def actor_observation(self) -> Tensor:
        return self._interface.observe(self.policy_inputs(), self._history)

    def _privileged_observation(self) -> Tensor:
        environment = self.episodes.environment
        terms = [environment.to_goal, environment.distance[:, None], environment.joint_speeds]
        terms += self.task.privileged_observations(TaskState(environment))
        terms.append(environment.base_from_objects[:, :, :3, 3].reshape(self.num_envs, -1))
        for name in self._randomized_parameters:
            upper_limit = PARAMETERS[name].widest[1]
            terms.append(environment.dynamics[name].mean(axis=1, keepdims=True) / upper_limit)
        return torch.from_numpy(np.hstack(terms)).float()

    def get_observations(self) -> TensorDict:
        groups = {"actor": self.actor_observation(), "privileged": self._privileged_observation()}
        return TensorDict(groups, [self.num_envs])

    def advance(self, actions: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Applies actions (N, J), and returns the rewards (N,) and the dones (N,). `reset_finished` must follow."""
        inputs = self.policy_inputs()
        targets, self._history = self._interface.joint_targets(actions, inputs, self._history)
        reward_terms, dones = self.episodes.advance(targets.numpy())
        rewards = np.sum(list(reward_terms.values()), axis=0)
        self._mean_rewards.append({name: float(np.mean(term)) for name, term in reward_terms.items()})
        self._record_first_environment(inputs, float(rewards[0]), bool(dones[0]))
        return rewards, dones

    def _record_first_environment(self, inputs: dict[str, Tensor], reward: float, is_done: bool) -> None:
        environment = self.episodes.environment
        goals, is_seen = self._interface.estimated_goal(inputs, self._history)
        tool = environment.base_from_tool[0, :3, 3].copy()
        step = RecordedStep(
            poses=poses_of(environment, np.zeros(1, int)),
            tool=tool,
            goal=tool + environment.to_goal[0],
            estimated_goal=goals[0].detach().numpy() if is_seen[0] else None,
            reward=reward,
        )
        self._recorded_steps.append(step)
        if not is_done:
            return
        if len(self._recorded_steps) == self.task.steps:
            outcome = Outcome(bool(environment.succeeded()[0]), float(environment.miss()[0]))
            self.last_episode = RecordedEpisode(self._recorded_steps, outcome)
        self._recorded_steps = []

    def reset_finished(self, dones: np.ndarray) -> None:
        self._history[torch.from_numpy(dones)] = 0
        self.episodes.reset_done(dones)
        if self._dropout:
            self._dropout.reset(dones)

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Tensor]]:
        """Returns the observations, rewards (N,), dones (N,) and extras. Every episode ends by timing out."""
        rewards, dones = self.advance(actions)
        self.reset_finished(dones)
        time_outs = torch.from_numpy(dones)
        return self.get_observations(), torch.from_numpy(rewards).float(), time_outs, {"time_outs": time_outs}
