"""Importing this registers each task with Gymnasium, as a vector environment such as `sim2real/Lift-v0`."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from perception.formats.configs import merged
from perception.policy.config import make_policy_config
from perception.policy.setup import make_environment
from perception.policy.vec_env import TaskEnv
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.tasks import TASKS
from perception.scene.assets import load_mesh

Info = dict[str, Any]
"""Gymnasium's info. Beside each key is one with a leading underscore, which masks the environments it holds for."""


class TaskVectorEnv(VectorEnv):
    """A task on state alone: the part's pose has the workcell's delays and calibration errors, but no encoder's.

    Args:
        num_envs: Environments stepped together.
        task: The task's name.
        mesh: The part's mesh file. By default, the built-in part.
        config: Keys of a policy's config, in the current or the stored spelling.
    """

    def __init__(
        self, num_envs: int, task: str, mesh: str | Path | None = None, config: dict[str, Any] | None = None
    ) -> None:
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        values = merged(config or {}, {"task": {"name": task}})
        self._config = make_policy_config(values, "config")
        part_mesh = load_mesh(Path(mesh) if mesh else None)
        self._workcell = lay_out_workcell(self._config.workcell, self._config.task, part_mesh)
        self._env = self._make_env()

        observation_shape = self._env.actor_observation().shape[1:]
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, observation_shape)
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (self._env.num_actions,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        if seed is None:
            self._env.restart(staggered=False)
        else:
            self._env = self._make_env()  # Gymnasium has just replaced the generator that the old one holds.
        return self._observe()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Episodes end only by their time limit, so they are truncated and never terminated."""
        rewards, truncated = self._env.advance(torch.tensor(np.asarray(actions), dtype=torch.float32))
        final_info = self._describe_final_step(truncated) if truncated.any() else {}
        self._env.reset_finished(truncated)
        self._env.episodes.outcomes.clear()
        self._env.episodes.randomizer.adapt()

        observations, info = self._observe()
        terminated = np.zeros_like(truncated)
        return observations, rewards, terminated, truncated, final_info | info

    def _make_env(self) -> TaskEnv:
        return make_environment(self._config, self._workcell, PerceptionNoiseModel(), self.num_envs, self.np_random)

    def _observe(self) -> tuple[np.ndarray, Info]:
        groups = self._env.get_observations()
        info = {"privileged": groups["privileged"].numpy(), "_privileged": np.ones(self.num_envs, bool)}
        return groups["actor"].numpy(), info

    def _describe_final_step(self, dones: np.ndarray) -> Info:
        """The last observation and the outcome of the episodes that have just ended, before they are reset."""
        episodes = self._env.episodes
        episodes.sense()
        return {
            "final_obs": self._env.actor_observation().numpy(),
            "_final_obs": dones,
            "final_info": {"success": self._config.task.succeeded(episodes.environment), "_success": dones},
            "_final_info": dones,
        }


for _task_name in TASKS:
    gymnasium.register(
        f"sim2real/{_task_name.title()}-v0",
        vector_entry_point=TaskVectorEnv,  # type: ignore[arg-type]
        kwargs={"task": _task_name},
    )
