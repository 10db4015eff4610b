"""Training with the renderer and the encoder in the loop.

The actor, told the true pose, is the teacher. A small network learns from the encoder's features to make up the
difference when it is told the encoder's pose. The encoder itself may learn too.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perception.console import track
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder, pooled
from perception.errors import UserError
from perception.formats.checkpoints import read_checkpoint
from perception.geometry.views import cut_view
from perception.policy.actor import Interface, Policy
from perception.policy.config import PolicyConfig
from perception.policy.setup import make_environment
from perception.robot.envs.environment import Environment
from perception.robot.envs.perception_noise import PoseObservations
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.runtime.control.controller import observe_pose
from perception.runtime.pose.estimator import PoseEstimator

_UPDATES, _VIEWS = 25, 16  # In an iteration, and in an update.
_RATE, _ENCODER_RATE = 1e-3, 1e-5


def encoder_checkpoint(config: PolicyConfig) -> dict[str, Any]:
    """Only what rebuilds and exports the encoder."""
    given = config.in_loop.checkpoint
    places = [given] if given else [config.encoder.parent / name for name in ("best.ckpt", "encoder/best.ckpt")]
    path = next(filter(Path.is_file, places), None)
    if path is None:
        raise UserError(f"{places[0]} does not exist, and fine-tuning needs it. Set in_loop.checkpoint.")
    stored = read_checkpoint(path, "encoder")
    return {"encoder": stored["encoder"], "state_dict": stored["state_dict"]}


class _Camera:
    """Eyes that keep each close view. As a sighting's features they give its number, from 1."""

    feature_count = 1

    def __init__(self, stage: WorkcellRenderer, estimator: PoseEstimator, width: int) -> None:
        self._stage, self.estimator = stage, estimator
        self.views, self.features = [np.zeros((estimator.input_spec.size,) * 2 + (3,), np.uint8)], [np.zeros(width)]

    def observe(
        self, environment: Environment, which: np.ndarray, believed: np.ndarray, rng: np.random.Generator
    ) -> PoseObservations:
        stage, workcell = self._stage, self._stage.workcell
        poses, confidences, numbers = np.tile(np.eye(4), (len(which), 1, 1)), np.zeros(len(which)), np.zeros(len(which))
        for at, (pose, joints) in enumerate(
            zip(environment.base_from_part[which], environment.joints[which], strict=True)
        ):
            rgb = stage.render(stage.sample_scene(pose, rng), pose, joints, rng).rgb
            estimate, _, features = observe_pose(
                self.estimator, rgb, workcell.camera, believed[at], workcell.known_table, True
            )
            if estimate is not None and features is not None:
                poses[at], confidences[at] = believed[at] @ estimate.camera_from_part, estimate.confidence
                numbers[at] = len(self.views)
                self.views.append(cut_view(rgb, workcell.camera, estimate.view))
                self.features.append(features)
        return PoseObservations(poses, confidences, numbers[:, None])


class InLoop:
    def __init__(
        self,
        config: PolicyConfig,
        stage: WorkcellRenderer,
        estimator: PoseEstimator,
        actor: dict[str, Tensor],
        stored: dict[str, Any] | None,
    ) -> None:
        self._config, self._stage, self.done = config, stage, stored["iterations"] if stored else 0
        blank = np.zeros((stage.workcell.camera.height, stage.workcell.camera.width, 3), np.uint8)
        width = len(
            estimator.run_network(blank, stage.workcell.camera, [estimator.crop_view(np.array([0, 0, 1.0]))])[
                0
            ].features
        )
        self._camera = _Camera(stage, estimator, width)
        self.policy = Policy(Interface(stage.workcell, config.task, config.memory), config.ppo.hidden, actor, width)
        assert self.policy.correction
        self._correction, self._encoder = self.policy.correction, None
        groups = [{"params": self._correction.parameters(), "lr": _RATE, "weight_decay": 0.1}]
        if config.in_loop.encoder == "fine_tuned":
            self._source = encoder_checkpoint(config)
            self._before = PoseEncoder.rebuild(self._source).requires_grad_(False)
            self._encoder = PoseEncoder.rebuild(stored["encoder"]) if stored else copy.deepcopy(self._before)
            groups.append(
                {"params": self._encoder.requires_grad_().parameters(), "lr": _ENCODER_RATE, "weight_decay": 0}
            )
        if stored:
            self._correction.load_state_dict(stored["correction"])
        self._optimizer = torch.optim.AdamW(groups)
        self._lessons: list[tuple[Tensor, Tensor, Tensor]] = []

    def state(self) -> dict[str, Any]:
        usual = np.mean(self._camera.features[1:] or self._camera.features, axis=0).tolist()
        state = {"iterations": self.done, "correction": self._correction.state_dict(), "usual_features": usual}
        if self._encoder is not None:
            weights = self._encoder.state_dict(prefix="encoder.")
            state["encoder"] = {"encoder": self._source["encoder"], "state_dict": weights}
        return state

    @torch.no_grad()
    def _play(self, rng: np.random.Generator) -> None:
        """Adds, for each step, the observation, what the action lacked, and which view was believed."""
        config, policy, count = self._config, self.policy, self._config.in_loop.episodes
        if self._encoder is not None:
            self._camera.estimator = torch_pose_estimator(self._encoder)
        episodes = make_environment(config, self._stage.workcell, self._camera, count, rng).episodes
        state = torch.zeros(count, policy.state_size)
        for step in range(config.task.steps):
            inputs = {name: torch.from_numpy(value) for name, value in episodes.inputs.items()}
            numbers = inputs.pop("features")[:, 0].long()
            truth = inputs | {"base_from_part": torch.from_numpy(episodes.environment.base_from_part).float()}
            (observation, action, _), wanted = policy.think(inputs, state), policy.think(truth, state)[1]
            self._lessons.append((observation, wanted.clamp(-1, 1) - action.clamp(-1, 1), numbers))
            features = torch.tensor(np.array([self._camera.features[number] for number in numbers])).float()
            targets, *states = policy(**inputs, features=features, state=state)
            state, (_, over) = states[0] if states else state, episodes.advance(targets.numpy())
            if step + 1 < config.task.steps:
                episodes.renew(over)

    def _learn(self, rng: np.random.Generator) -> None:
        observations, lacks, numbers = map(torch.cat, zip(*self._lessons, strict=True))
        believed = np.setdiff1d(numbers.numpy(), [0])
        for _ in range(_UPDATES * bool(len(believed))):
            chosen = rng.choice(believed, min(_VIEWS, len(believed)), replace=False)
            features, drift = torch.tensor(np.array([self._camera.features[it] for it in chosen])).float(), 0.0
            if self._encoder is not None:
                images = torch.from_numpy(np.array([self._camera.views[it] for it in chosen])).permute(0, 3, 1, 2) / 255
                cells = self._encoder(images).decoder
                features = pooled(cells, self._encoder.votes(cells).mask_logit.sigmoid().detach())
                # These frames are renders. Held near what it was, the encoder keeps what the photos taught it.
                drift = (cells - self._before(images).decoder).square().mean()
            rows, views = torch.nonzero(numbers[:, None] == torch.from_numpy(chosen), as_tuple=True)
            error = torch.nn.functional.l1_loss(self._correction(observations[rows], features[views]), lacks[rows])
            self._optimizer.zero_grad()
            (error + drift).backward()
            self._optimizer.step()

    def run(self, rng: np.random.Generator) -> Iterator[None]:
        """Yields after each iteration."""
        left = range(self.done, self._config.in_loop.iterations)
        for _ in track(left, "Training with the encoder in the loop", len(left)):
            self._play(rng)
            self._learn(rng)
            self.done += 1
            yield
