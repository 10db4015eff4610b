"""The image and feature observations of the Gymnasium environments. In shapes, N is the number of environments."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from perception.encoder.features import load_frozen_encoder
from perception.policy.gym_config import GymSettings
from perception.policy.interface import ArmInterface
from perception.policy.vec_env import TaskEnv
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.pixel_episodes import CameraEpisodes, Capture, RenderedFrames, frame_batches, image_input
from perception.robot.sim.dynamics import active_parameters
from perception.robot.sim.randomizer import Randomizer


class _JointInterface(ArmInterface):
    """Its observation is what the arm knows of itself: the joints, its other sensors, and any motion history."""

    def observe(self, inputs: Mapping[str, Tensor], history: Tensor) -> Tensor:
        terms = [inputs["joints"], *self._sensor_terms(inputs)]
        return torch.cat(terms + self._motion_terms(inputs["joints"], history), dim=1)

    def joint_targets(self, action: Tensor, inputs: Mapping[str, Tensor], history: Tensor) -> tuple[Tensor, Tensor]:
        return self._step_joints(action.clamp(-1, 1), inputs["joints"], history)

    def estimated_goal(self, inputs: Mapping[str, Tensor], next_history: Tensor) -> tuple[Tensor, Tensor]:
        count = len(inputs["joints"])
        return torch.zeros(count, 3), torch.zeros(count, dtype=torch.bool)


class PixelObservations:
    """Makes the environment behind `observation="pixels"` or `"features"`, and reads its observations."""

    renderer: BatchRenderer
    """That of the environment that was made last."""

    def __init__(self, settings: GymSettings) -> None:
        self._settings = settings
        self._encoder = load_frozen_encoder(settings.config.encoder) if settings.observation == "features" else None
        if self._encoder is not None and torch.cuda.is_available():
            self._encoder.cuda()

    def make_env(self, num_envs: int, rng: np.random.Generator) -> TaskEnv:
        config = self._settings.config
        workcell = self._settings.workcell
        size = None if self._encoder is None else self._encoder.image_size
        self.renderer = BatchRenderer(workcell, self._settings.scene, num_envs, rng, size=size)
        source = RenderedFrames(self.renderer, None if self._encoder is None else self._encode)

        parameters = active_parameters(config.task.touches_part, workcell.config.imu)
        environment = Environment(workcell, config.task, num_envs, rng, config.physics)
        self._episodes = CameraEpisodes(environment, source, Randomizer(config.randomization, parameters), rng)
        interface = _JointInterface(workcell, config.task, config.memory)
        return TaskEnv(self._episodes, interface, [] if config.randomization.mode == "none" else parameters)

    def observe(self, proprioception: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        """Joins the cameras' latest frames or features to the environment's own observation (N, P)."""
        captures = self._episodes.latest
        if self._encoder is not None:
            return np.hstack([*(capture["features"] for capture in captures), proprioception])
        # A frame is held for several steps, and a caller may write to its observation.
        images = {image_input(index): capture["rgb"].copy() for index, capture in enumerate(captures)}
        return images | {"proprioception": proprioception}

    def _encode(self, rgb: np.ndarray, depth: np.ndarray, camera_index: int) -> Capture:
        assert self._encoder is not None
        batches = frame_batches(rgb, on_cpu=not torch.cuda.is_available())
        return {"features": torch.cat([self._encoder(rgb[batch], depth[batch]) for batch in batches]).cpu().numpy()}
