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
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.tasks import TASKS
from perception.scene.assets import load_mesh


class TaskVectorEnv(VectorEnv):
    """State only: the part is seen with the cell's delays and calibration errors, but without an encoder."""

    def __init__(
        self, num_envs: int, task: str, mesh: str | Path | None = None, config: dict[str, Any] | None = None
    ) -> None:
        """`config` holds keys of a policy's config."""
        self._config = make_policy_config(merged(config or {}, {"task": {"name": task}}), "config")
        self._workcell = lay_out_workcell(
            self._config.workcell, self._config.task, load_mesh(Path(mesh) if mesh else None)
        )
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._start()
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self._env.observe().shape[1:])
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (self._env.num_actions,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _start(self) -> None:
        self._env = make_environment(
            self._config, self._workcell, PerceptionNoiseModel(), self.num_envs, self.np_random
        )

    def _observed(self, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        groups, everywhere = self._env.get_observations(), np.ones(self.num_envs, bool)
        return groups["actor"].numpy(), info | {"privileged": groups["privileged"].numpy(), "_privileged": everywhere}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:
            self._env.restart(staggered=False)
        else:
            self._start()
        return self._observed({})

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        episodes, info = self._env.episodes, {}
        rewards, over = self._env.advance(torch.tensor(np.asarray(actions), dtype=torch.float32))
        if over.any():
            episodes.sense()
            success = {"success": self._config.task.succeeded(episodes.environment), "_success": over}
            info = {
                "final_obs": self._env.observe().numpy(),
                "_final_obs": over,
                "final_info": success,
                "_final_info": over,
            }
        self._env.renew(over)
        episodes.outcomes.clear()
        episodes.randomizer.adapt()
        observation, info = self._observed(info)
        return observation, np.sum(list(rewards.values()), axis=0), np.zeros_like(over), over, info


for _name in TASKS:
    gymnasium.register(f"sim2real/{_name.title()}-v0", vector_entry_point=TaskVectorEnv, kwargs={"task": _name})  # type: ignore[arg-type]
