"""The last stage of training, with the renderer and the encoder in the loop.

The teacher is the trained actor, given the part's true pose. Given the encoder's pose, the same actor acts a little
differently, and a small network learns to correct that from the encoder's features. The encoder may be fine-tuned too.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perception.console import track
from perception.encoder.checkpoint import StoredEncoder
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder, masked_average
from perception.errors import UserError
from perception.formats.checkpoints import read_checkpoint
from perception.geometry.camera import Camera
from perception.geometry.views import cut_view
from perception.policy.actor import Interface, Policy
from perception.policy.checkpoint import InLoopState
from perception.policy.config import PolicyConfig
from perception.policy.setup import make_environment
from perception.robot.envs.environment import Environment
from perception.robot.envs.perception_noise import PoseObservations
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.runtime.control.controller import observe_pose
from perception.runtime.pose.estimator import PoseEstimator

_UPDATES_PER_ITERATION = 25
_CROPS_PER_UPDATE = 16
_CORRECTION_LEARNING_RATE = 1e-3
_CORRECTION_WEIGHT_DECAY = 0.1
_ENCODER_LEARNING_RATE = 1e-5
_NO_CROP = 0  # The crop index of a step at which the part has not been seen.


def read_encoder_to_fine_tune(config: PolicyConfig) -> StoredEncoder:
    """Reads `in_loop.checkpoint`, or else the best.ckpt near the encoder's ONNX file."""
    if config.in_loop.checkpoint:
        candidates = [config.in_loop.checkpoint]
    else:
        candidates = [config.encoder.parent / "best.ckpt", config.encoder.parent / "encoder/best.ckpt"]
    for path in candidates:
        if path.is_file():
            checkpoint = read_checkpoint(path, "encoder")
            return {"encoder": checkpoint["encoder"], "state_dict": checkpoint["state_dict"]}
    raise UserError(f"{candidates[0]} does not exist, and fine-tuning needs it. Set in_loop.checkpoint.")


def _count_features(estimator: PoseEstimator, camera: Camera) -> int:
    """The length of the encoder's feature vector, found by running it on a blank frame."""
    blank_frame = np.zeros((camera.height, camera.width, 3), np.uint8)
    central_crop = estimator.crop_view(np.array([0, 0, 1.0]))
    (maps,) = estimator.run_network(blank_frame, camera, [central_crop])
    return len(maps.features)


class _CachingPoseSource:
    """Renders frames and estimates poses. Caches each crop, and returns its 1-based index in place of features.

    The index passes through the camera's delay with the pose, so each step knows which crop its pose came from.
    """

    feature_count = 1

    def __init__(self, renderer: WorkcellRenderer, estimator: PoseEstimator, encoder_feature_count: int) -> None:
        self._renderer = renderer
        self.estimator = estimator
        crop_size = estimator.input_spec.size
        self._crops = [np.zeros((crop_size, crop_size, 3), np.uint8)]
        self._features = [np.zeros(encoder_feature_count)]

    def observe(
        self, environment: Environment, env_ids: np.ndarray, base_from_camera: np.ndarray, rng: np.random.Generator
    ) -> PoseObservations:
        """`base_from_camera` (n, 4, 4) is the calibration that the robot in each of `env_ids` (n,) believes."""
        workcell = self._renderer.workcell
        true_poses = environment.base_from_part[env_ids]
        joint_positions = environment.joints[env_ids]
        poses = np.tile(np.eye(4), (len(env_ids), 1, 1))
        confidences = np.zeros(len(env_ids))
        crop_indices = np.full(len(env_ids), _NO_CROP, float)

        for row, true_pose in enumerate(true_poses):
            scene = self._renderer.sample_scene(true_pose, rng)
            objects = environment.base_from_objects[env_ids[row]]
            rgb = self._renderer.render(scene, true_pose, joint_positions[row], rng, base_from_objects=objects).rgb
            observation = observe_pose(
                self.estimator, rgb, workcell.camera, base_from_camera[row], workcell.known_table, with_features=True
            )
            estimate = observation.estimate
            if estimate is None or observation.features is None:
                continue
            poses[row] = base_from_camera[row] @ estimate.camera_from_part
            confidences[row] = estimate.inlier_score
            crop_indices[row] = len(self._crops)
            self._crops.append(cut_view(rgb, workcell.camera, estimate.view))
            self._features.append(observation.features)
        return PoseObservations(poses, confidences, crop_indices[:, None])

    def crops(self, indices: Sequence[int]) -> Tensor:
        """Returns the cached crops as images (n, 3, S, S) in 0 to 1."""
        crops = np.array([self._crops[index] for index in indices])
        return torch.from_numpy(crops).permute(0, 3, 1, 2) / 255

    def features(self, indices: Sequence[int]) -> Tensor:
        """Returns the feature vectors (n, C) that the encoder gave for those crops when they were cached."""
        return torch.tensor(np.array([self._features[index] for index in indices])).float()

    def mean_features(self) -> list[float]:
        """Over all cached crops. Zeros if the part has never been seen."""
        return np.mean(self._features[1:] or self._features, axis=0).tolist()


class _Samples(NamedTuple):
    """Training data for the correction, with a row for each step of each episode."""

    observations: Tensor
    """(n, observation size) normalized, with the encoder's pose."""
    action_errors: Tensor
    """(n, J) the action for the true pose, minus the action for the encoder's."""
    crop_indices: Tensor
    """(n,) of the crop from which the held pose was estimated."""


class _FineTunedEncoder:
    """An encoder that learns, beside a frozen copy of what it was."""

    def __init__(self, config: PolicyConfig, resumed: InLoopState | None) -> None:
        stored = read_encoder_to_fine_tune(config)
        self._blueprint = stored["encoder"]
        self._original = PoseEncoder.rebuild(stored).requires_grad_(False)
        self.network = PoseEncoder.rebuild(resumed["encoder"]) if resumed else copy.deepcopy(self._original)
        self.network.requires_grad_(True)

    def features_and_drift(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns feature vectors (n, C), and the mean squared change of the feature map from the original encoder's.

        These images are renders. Penalizing the drift keeps what the encoder learnt from real photos.
        """
        feature_map = self.network(images).decoder
        mask = self.network.votes(feature_map).mask_logit.sigmoid().detach()
        features = masked_average(feature_map, mask)
        drift = (feature_map - self._original(images).decoder).square().mean()
        return features, drift

    def to_stored(self) -> StoredEncoder:
        return {"encoder": self._blueprint, "state_dict": self.network.state_dict(prefix="encoder.")}


class InLoopTrainer:
    """Alternates between rendered episodes and supervised updates on all the steps gathered so far."""

    def __init__(
        self,
        config: PolicyConfig,
        renderer: WorkcellRenderer,
        estimator: PoseEstimator,
        actor_weights: Mapping[str, Tensor],
        resumed: InLoopState | None,
    ) -> None:
        self._config = config
        self._workcell = renderer.workcell
        self.iterations_done = resumed["iterations"] if resumed else 0
        self._samples: list[_Samples] = []

        feature_count = _count_features(estimator, self._workcell.camera)
        self._pose_source = _CachingPoseSource(renderer, estimator, feature_count)
        interface = Interface(self._workcell, config.task, config.memory)
        self._policy = Policy(interface, config.ppo.hidden, actor_weights, feature_count)
        assert self._policy.correction is not None
        self._correction = self._policy.correction
        if resumed:
            self._correction.load_state_dict(resumed["correction"])

        self._optimizer = torch.optim.AdamW(
            self._correction.parameters(), lr=_CORRECTION_LEARNING_RATE, weight_decay=_CORRECTION_WEIGHT_DECAY
        )
        self._encoder = None
        if config.in_loop.encoder == "fine_tuned":
            self._encoder = _FineTunedEncoder(config, resumed)
            self._optimizer.add_param_group(
                {"params": self._encoder.network.parameters(), "lr": _ENCODER_LEARNING_RATE, "weight_decay": 0}
            )

    def run(self, rng: np.random.Generator) -> Iterator[InLoopState]:
        """Runs the iterations that are left, and yields the state to store after each."""
        remaining = range(self.iterations_done, self._config.in_loop.iterations)
        for _ in track(remaining, "Training with the encoder in the loop", len(remaining)):
            self._collect_episodes(rng)
            self._update(rng)
            self.iterations_done += 1
            yield self._state()

    def _state(self) -> InLoopState:
        state: InLoopState = {
            "iterations": self.iterations_done,
            "correction": self._correction.state_dict(),
            "usual_features": self._pose_source.mean_features(),
        }
        if self._encoder is not None:
            state["encoder"] = self._encoder.to_stored()
        return state

    @torch.no_grad()
    def _collect_episodes(self, rng: np.random.Generator) -> None:
        """Runs one episode of the corrected policy in each environment, and keeps a sample of every step."""
        if self._encoder is not None:
            self._pose_source.estimator = torch_pose_estimator(self._encoder.network)
            self._pose_source.estimator.corrects_scale = False
        num_envs = self._config.in_loop.episodes
        num_steps = self._config.task.steps
        env = make_environment(self._config, self._workcell, self._pose_source, num_envs, rng)
        state = torch.zeros(num_envs, self._policy.state_size)

        for step in range(num_steps):
            inputs = env.policy_inputs()
            crop_indices = inputs.pop("features")[:, 0].long()
            true_poses = torch.from_numpy(env.episodes.environment.base_from_part).float()
            student = self._policy.run_actor(inputs, state)
            teacher = self._policy.run_actor(inputs | {"base_from_part": true_poses}, state)
            action_errors = teacher.action.clamp(-1, 1) - student.action.clamp(-1, 1)
            self._samples.append(_Samples(student.observation, action_errors, crop_indices))

            features = self._pose_source.features(crop_indices.tolist())
            outputs = self._policy(**inputs, features=features, state=state)
            if self._policy.state_size:
                state = outputs[1]
            _, dones = env.episodes.advance(outputs[0].numpy())
            if step + 1 < num_steps:  # After the last, this would render the start of episodes that never run.
                env.episodes.reset_done(dones)

    def _update(self, rng: np.random.Generator) -> None:
        samples = _Samples(
            observations=torch.cat([step.observations for step in self._samples]),
            action_errors=torch.cat([step.action_errors for step in self._samples]),
            crop_indices=torch.cat([step.crop_indices for step in self._samples]),
        )
        used_crops = np.setdiff1d(samples.crop_indices.numpy(), [_NO_CROP])
        if len(used_crops) == 0:
            return
        for _ in range(_UPDATES_PER_ITERATION):
            batch_crops = rng.choice(used_crops, min(_CROPS_PER_UPDATE, len(used_crops)), replace=False)
            loss = self._loss(samples, batch_crops)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()

    def _loss(self, samples: _Samples, batch_crops: np.ndarray) -> Tensor:
        """The correction's L1 error at every step whose pose came from one of `batch_crops`, plus any drift."""
        drift: Tensor | float = 0.0
        if self._encoder is None:
            features = self._pose_source.features(batch_crops.tolist())
        else:
            features, drift = self._encoder.features_and_drift(self._pose_source.crops(batch_crops.tolist()))

        step_uses_crop = samples.crop_indices[:, None] == torch.from_numpy(batch_crops)
        sample_rows, feature_rows = torch.nonzero(step_uses_crop, as_tuple=True)
        corrections = self._correction(samples.observations[sample_rows], features[feature_rows])
        return functional.l1_loss(corrections, samples.action_errors[sample_rows]) + drift
