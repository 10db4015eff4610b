"""Importing this registers each task with Gymnasium, as a vector environment such as `sim2real/Lift-v1`."""

from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from perception.errors import require
from perception.policy.gym_config import TASKS_OF_VERSION_0, GymSettings, make_settings
from perception.policy.gym_pixels import PixelObservations
from perception.policy.setup import make_environment
from perception.policy.vec_env import TaskEnv
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.episodes import EpisodeLoop
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.workcell_state import poses_of
from perception.robot.tasks import TASKS

Observations = np.ndarray | dict[str, np.ndarray]
Info = dict[str, Any]
"""Gymnasium's info. Beside each key is one with a leading underscore, which masks the environments it holds for."""


class TaskVectorEnv(VectorEnv):
    """A task in many workcells at once, with the workcell's delays and calibration errors.

    Args:
        num_envs: Environments stepped together.
        task: The task's name.
        mesh: The part's mesh file. By default, the built-in part.
        config: Keys of a policy's config, in the current or the stored spelling. Those that would be ignored, such as
            the trainer's, are refused.
        observation: `pose` (the default) is the part's pose without an encoder's errors, `pixels` the cameras' frames,
            and `features` an encoder's features of those frames.
        encoder: That encoder's checkpoint.
        scene: Keys of a render config's `scene`, for the size and the appearance of the frames.
        render_mode: `rgb_array` is the only one.
        version: That of the environment's id, which sets the actions and the default dynamics.
    """

    def __init__(
        self,
        num_envs: int,
        task: str,
        mesh: str | Path | None = None,
        config: dict[str, Any] | None = None,
        observation: str | None = None,
        encoder: str | Path | None = None,
        scene: dict[str, Any] | None = None,
        render_mode: str | None = None,
        version: int = 0,
    ) -> None:
        require(render_mode in (None, "rgb_array"), f"render_mode is {render_mode!r}. The only one is 'rgb_array'.")
        arguments = {"observation": observation, "encoder": encoder}
        values = (config or {}) | {key: value for key, value in arguments.items() if value is not None}
        self._settings = make_settings(task, version, mesh, values, scene)
        self._config = self._settings.config
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": self._config.task.control_hz,
        }

        self._pixels = None if self._settings.observation == "pose" else PixelObservations(self._settings)
        self._viewer: _Viewer | None = None
        self._env = self._make_env()
        self.single_observation_space = _single_space(self._observations())
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (self._env.num_actions,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observations, Info]:
        super().reset(seed=seed)
        if self._viewer is not None:
            self._viewer.forget_episodes()
        if seed is None:
            self._env.restart(staggered=False)
        else:
            self._env = self._make_env()  # Gymnasium has just replaced the generator that the old one holds.
        return self._observe()

    def step(self, actions: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Episodes end only by their time limit, so they are truncated and never terminated."""
        rewards, truncated = self._env.advance(torch.tensor(np.asarray(actions), dtype=torch.float32))
        final_info = self._describe_final_step(truncated) if truncated.any() else {}
        self._env.reset_finished(truncated)
        self._env.episodes.outcomes.clear()
        self._env.episodes.randomizer.adapt()

        observations, info = self._observe()
        terminated = np.zeros_like(truncated)
        return observations, rewards, terminated, truncated, final_info | info

    def render(self) -> tuple[np.ndarray, ...]:
        """What the first camera sees now in each environment, as (H, W, 3) uint8 RGB. It does not affect episodes."""
        if self._viewer is None:
            self._viewer = _Viewer(self._settings, self.num_envs)
        return tuple(self._viewer.render(self._env.episodes, self._pixels.renderer if self._pixels else None))

    def _make_env(self) -> TaskEnv:
        if self._pixels is not None:
            return self._pixels.make_env(self.num_envs, self.np_random)
        workcell = self._settings.workcell
        return make_environment(self._config, workcell, PerceptionNoiseModel(), self.num_envs, self.np_random)

    def _observations(self) -> Observations:
        observations = self._env.actor_observation().numpy()
        return observations if self._pixels is None else self._pixels.observe(observations)

    def _observe(self) -> tuple[Observations, Info]:
        privileged = self._env.get_observations()["privileged"].numpy()
        return self._observations(), {"privileged": privileged, "_privileged": np.ones(self.num_envs, bool)}

    def _describe_final_step(self, dones: np.ndarray) -> Info:
        """The last observation and the outcome of the episodes that have just ended, before they are reset."""
        episodes = self._env.episodes
        episodes.sense()
        return {
            "final_obs": self._final_observations(),
            "_final_obs": dones,
            "final_info": {"success": episodes.environment.succeeded(), "_success": dones},
            "_final_info": dones,
        }

    def _final_observations(self) -> np.ndarray:
        """Gymnasium indexes these by environment first, so dicts become an array of dicts."""
        observations = self._observations()
        if isinstance(observations, np.ndarray):
            return observations
        return np.array(list(iterate(self.observation_space, observations)), object)


class _Viewer:
    """Draws `render`'s frames, with a generator of its own."""

    def __init__(self, settings: GymSettings, num_envs: int) -> None:
        self._settings = settings
        self._rng = np.random.default_rng(0)
        self._episode_numbers = np.full(num_envs, -1)

    @cached_property
    def _own_renderer(self) -> BatchRenderer:
        return BatchRenderer(self._settings.workcell, self._settings.scene, len(self._episode_numbers), self._rng)

    def forget_episodes(self) -> None:
        self._episode_numbers[:] = -1

    def render(self, episodes: EpisodeLoop, renderer: BatchRenderer | None) -> np.ndarray:
        """(N, H, W, 3). `renderer` is the episodes' own, if they have one, and has their appearance."""
        env_ids = np.arange(len(self._episode_numbers))
        poses = poses_of(episodes.environment, env_ids)
        if renderer is None:
            renderer = self._own_renderer
            new_ids = np.flatnonzero(self._episode_numbers != episodes.episode_numbers)
            if len(new_ids):
                renderer.reset(new_ids, poses.base_from_part[new_ids], self._rng)
            self._episode_numbers[:] = episodes.episode_numbers
        noise_rngs = [self._rng] * len(env_ids)
        return renderer.render_poses(env_ids, poses, 0, noise_rngs).rgb


def _single_space(observations: Observations) -> gymnasium.Space:
    """The space of one environment's part of a batch of observations."""
    if isinstance(observations, dict):
        return gymnasium.spaces.Dict({name: _single_space(values) for name, values in observations.items()})
    if observations.dtype == np.uint8:
        return gymnasium.spaces.Box(0, 255, observations.shape[1:], np.uint8)
    return gymnasium.spaces.Box(-np.inf, np.inf, observations.shape[1:])


for _task_name in TASKS:
    for _version in (0, 1) if _task_name in TASKS_OF_VERSION_0 else (1,):
        gymnasium.register(
            f"sim2real/{_task_name.title()}-v{_version}",
            vector_entry_point=TaskVectorEnv,  # type: ignore[arg-type]
            kwargs={"task": _task_name, "version": _version},
        )
