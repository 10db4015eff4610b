"""A pixel policy's two training environments: one renders and encodes, and one replays the encoder's errors."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from perception.encoder.visuomotor import VisuomotorEncoder
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.policy.config import PolicyConfig
from perception.policy.encoder_noise import EncoderErrors, EncoderNoiseModel, measure_encoder_errors
from perception.policy.pixel_actor import PixelInterface, episode_inputs
from perception.policy.sensor_dropout import SensorDropout, make_dropout
from perception.policy.vec_env import TaskEnv
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.pixel_episodes import CameraEpisodes, PixelEpisodes
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import RandomizationConfig, active_parameters
from perception.robot.sim.randomizer import Randomizer
from perception.scene.config import SceneConfig


class UnrenderedEnv(TaskEnv):
    episodes: CameraEpisodes

    def _sensed_inputs(self) -> dict[str, Tensor]:
        cameras = self.episodes.latest
        estimates = {name: np.stack([camera[name] for camera in cameras], axis=1) for name in cameras[0]}
        estimates["part_depth"] = estimates["part_depth"][:, :1]
        return {name: torch.from_numpy(value) for name, value in (self.episodes.inputs | estimates).items()}


class RenderedEnv(TaskEnv):
    episodes: PixelEpisodes

    def __init__(
        self,
        episodes: PixelEpisodes,
        interface: PixelInterface,
        randomized_parameters: list[str],
        dropout: SensorDropout | None,
        spec: VisuomotorSpec,
    ) -> None:
        super().__init__(episodes, interface, randomized_parameters, dropout)
        self._spec = spec

    def _sensed_inputs(self) -> dict[str, Tensor]:
        readings = {"joints": self.episodes.inputs["joints"], **self.episodes.sensor_readings}
        tensors = {name: torch.from_numpy(value) for name, value in readings.items()}
        return tensors | episode_inputs(self.episodes, self._spec)


@dataclass(frozen=True)
class PixelEnvironments:
    """Builds the environments of one training."""

    config: PolicyConfig
    workcell: Workcell
    encoder: VisuomotorEncoder
    appearance: SceneConfig
    gpu: int = 0
    """The device's index, for physics and rendering that run on one."""

    def measure_errors(self, rng: np.random.Generator) -> EncoderErrors:
        no_range = (0.0, 0.0)
        ranges = self.config.randomization.initial_ranges
        ranges = replace(ranges, camera_delay=no_range, camera_jitter=no_range, dropped_frames=no_range)
        pixels = self.config.pixels
        randomizer = Randomizer(RandomizationConfig("fixed", ranges), [])
        episodes = self._rendered_episodes(min(pixels.num_envs, pixels.noise_episodes), randomizer, rng)
        return measure_encoder_errors(episodes, self.encoder.spec, pixels.noise_episodes, rng)

    def unrendered(self, errors: EncoderErrors, rng: np.random.Generator) -> UnrenderedEnv:
        num_envs = self.config.ppo.num_envs
        randomizer = Randomizer(self.config.randomization, self._active_parameters)
        episodes = CameraEpisodes(self._physics(num_envs, rng), EncoderNoiseModel(errors, num_envs), randomizer, rng)
        return UnrenderedEnv(episodes, self._interface(), self._randomized_parameters, self._dropout(episodes, rng))

    def rendered(self, randomizer: Randomizer, rng: np.random.Generator) -> RenderedEnv:
        episodes = self._rendered_episodes(self.config.pixels.num_envs, randomizer, rng)
        dropout = self._dropout(episodes, rng)
        return RenderedEnv(episodes, self._interface(), self._randomized_parameters, dropout, self.encoder.spec)

    def _dropout(self, episodes: CameraEpisodes, rng: np.random.Generator) -> SensorDropout | None:
        return make_dropout(episodes, self.config.sensor_dropout, len(self.workcell.cameras), rng)

    @property
    def _active_parameters(self) -> list[str]:
        return active_parameters(self.config.task.touches_part, self.workcell.config.imu)

    @property
    def _randomized_parameters(self) -> list[str]:
        return [] if self.config.randomization.mode == "none" else self._active_parameters

    def _interface(self) -> PixelInterface:
        return PixelInterface(self.workcell, self.config, self.encoder.feature_dim)

    def _physics(self, num_envs: int, rng: np.random.Generator) -> Environment:
        return Environment(self.workcell, self.config.task, num_envs, rng, self.config.physics, self.gpu)

    def _rendered_episodes(self, num_envs: int, randomizer: Randomizer, rng: np.random.Generator) -> PixelEpisodes:
        size = (self.encoder.spec.width, self.encoder.spec.height)
        renderer = BatchRenderer(self.workcell, self.appearance, num_envs, rng, size=size, gpu=self.gpu)
        return PixelEpisodes(self._physics(num_envs, rng), renderer, randomizer, rng, encoder=self.encoder)
