"""The perception noise model of a visuomotor encoder: its errors on rendered episodes, replayed on the true state.

An encoder's errors last for an episode, whose appearance and camera pose cause them. So each simulated episode replays
one measured episode, and takes the frame of it in which the tool was placed most alike.

In shapes, E is the measured episodes, T the frames in each, C the cameras, K the keypoints, W the widths and D the
encoder's feature size. Lengths are in metres.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from perception.console import Progress
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.formats.workcell_labels import WIDTH_DIRECTIONS
from perception.policy.pixel_actor import episode_inputs
from perception.robot.envs.environment import Environment
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.robot.envs.workcell_state import true_state

_EXPERT_ACTION_STD = 0.15  # So that the measured episodes stray as a student's do.
_ERROR_SCALES = (0.5, 1.5)  # Each replayed episode's errors are scaled by a factor between these.
_SITUATION_JITTER = 0.005  # By which the placement is blurred, so that a tool at rest does not repeat one frame.


class _Truth(NamedTuple):
    """What a perfect encoder would give in n environments."""

    points: np.ndarray
    """(n, C, K, 3) in each camera's mount frame."""
    widths: np.ndarray
    """(n, C, W)"""
    situations: np.ndarray
    """(n, 4) the vector from the tool to the part, and the part's height above the table."""
    part_depth: np.ndarray
    """(n, 1) of the part's centre, in the first camera."""


def _truth(environment: Environment, env_ids: np.ndarray) -> _Truth:
    workcell = environment.workcell
    in_base = np.stack([environment.part_centres[env_ids], environment.base_from_tool[env_ids, :3, 3]], axis=1)
    points = []
    widths = []
    for index, camera in enumerate(workcell.cameras):
        chain = workcell.arm.chain_to(camera.link)
        base_from_mount = chain.pose(environment.joints[env_ids]) if chain else np.eye(4)[None]
        points.append((in_base - base_from_mount[:, None, :3, 3]) @ base_from_mount[:, :3, :3])
        widths.append(true_state(environment, env_ids, index)[:, -WIDTH_DIRECTIONS:])
    situations = np.column_stack([in_base[:, 0] - in_base[:, 1], environment.part_clearance[env_ids]])
    part_depth = (points[0][:, 0] - workcell.mount_from_camera[:3, 3]) @ workcell.mount_from_camera[:3, 2:3]
    return _Truth(np.stack(points, axis=1), np.stack(widths, axis=1), situations, part_depth)


@dataclass(frozen=True)
class EncoderErrors:
    situations: np.ndarray
    """(E, T, 4) as in `_Truth`."""
    point_errors: np.ndarray
    """(E, T, C, K, 3) in each camera's mount frame."""
    presence: np.ndarray
    """(E, T, C, K)"""
    features: np.ndarray
    """(E, T, C, D). They say nothing of a replayed episode, and only give an actor values of the right size."""
    mean_width: np.ndarray
    """(C, 1)"""
    width_gain: np.ndarray
    """(C, 1) the slope of estimated against true widths. An unsure regression shrinks towards the mean."""
    width_residuals: np.ndarray
    """(E, T, C, W) about that line."""
    depth_offsets: np.ndarray
    """(E, T, 1) from the part's centre to the measured surface, or NaN without a reading."""

    @classmethod
    def from_stored(cls, stored: dict[str, Tensor]) -> Self:
        return cls(**{name: tensor.numpy() for name, tensor in stored.items()})

    def to_stored(self) -> dict[str, Tensor]:
        return {key.name: torch.tensor(getattr(self, key.name), dtype=torch.float32) for key in fields(self)}

    def describe(self) -> str:
        """One sentence on the first camera's errors."""
        errors = np.linalg.norm(self.point_errors[:, :, 0, 0], axis=-1) * 1000
        return (
            f"On rendered episodes the encoder places the part within {np.median(errors):.1f} mm in half of the "
            f"frames, and within {np.percentile(errors, 90):.1f} mm in 90%."
        )


def measure_encoder_errors(
    episodes: PixelEpisodes, spec: VisuomotorSpec, num_episodes: int, rng: np.random.Generator
) -> EncoderErrors:
    """Runs the noisy scripted expert in `episodes`, whose frames must be encoded, and neither late nor dropped."""
    environment = episodes.environment
    task = environment.task
    env_ids = np.arange(environment.num_envs)
    num_rounds = -(-num_episodes // environment.num_envs)

    frames: list[dict[str, np.ndarray]] = []
    with Progress("Measuring the encoder's errors", num_rounds * task.steps) as progress:
        for step in range(num_rounds * task.steps):
            if step % task.steps % task.steps_per_frame == 0:
                estimates = episode_inputs(episodes, spec)
                truth = {f"true_{name}": value for name, value in _truth(environment, env_ids)._asdict().items()}
                frames.append(truth | {name: value.cpu().numpy() for name, value in estimates.items()})
            actions = environment.expert_actions(compensate_delay=True)
            actions = (actions + rng.normal(0, _EXPERT_ACTION_STD, actions.shape)).clip(-1, 1)
            episodes.step(environment.targets_for(actions))
            progress.update(step + 1)

    def by_episode(name: str) -> np.ndarray:
        """(rounds * T, N, ...) to (E, T, ...)."""
        rounds = np.split(np.array([frame[name] for frame in frames]), num_rounds)
        return np.concatenate(rounds, axis=1).swapaxes(0, 1)[:num_episodes]

    mean_width = by_episode("true_widths").mean(axis=(0, 1, 3))[:, None]
    true_widths = by_episode("true_widths") - mean_width
    widths = by_episode("widths") - mean_width
    covariance = (widths * true_widths).mean(axis=(0, 1, 3))
    width_gain = (covariance / (np.square(true_widths).mean(axis=(0, 1, 3)) + 1e-12)).clip(0, 1)[:, None]
    return EncoderErrors(
        situations=by_episode("true_situations"),
        point_errors=by_episode("points") - by_episode("true_points"),
        presence=by_episode("presence"),
        features=by_episode("features"),
        mean_width=mean_width,
        width_gain=width_gain,
        width_residuals=widths - width_gain * true_widths,
        depth_offsets=(by_episode("part_depth") if "part_depth" in frames[0] else np.nan)
        - by_episode("true_part_depth"),
    )


class EncoderNoiseModel:
    """A source for `CameraEpisodes` that gives each camera's `encoder_inputs` without rendering."""

    def __init__(self, errors: EncoderErrors, num_envs: int) -> None:
        self._errors = errors
        self._episode_ids = np.zeros(num_envs, int)
        self._scales = np.ones(num_envs)

    def reset(self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator) -> None:
        count = len(env_ids)
        self._episode_ids[env_ids] = rng.integers(len(self._errors.situations), size=count)
        # The sign is random, so that the policy cannot learn a bias that real images will not have.
        self._scales[env_ids] = rng.choice([-1, 1], count) * rng.uniform(*_ERROR_SCALES, count)

    def capture(
        self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator
    ) -> list[dict[str, np.ndarray]]:
        errors = self._errors
        truth = _truth(environment, env_ids)
        episode_ids = self._episode_ids[env_ids]
        situations = truth.situations + rng.normal(0, _SITUATION_JITTER, truth.situations.shape)
        differences = errors.situations[episode_ids] - situations[:, None]
        frames = (episode_ids, np.square(differences).sum(axis=2).argmin(axis=1))

        scales = self._scales[env_ids, None, None]
        expected_widths = errors.mean_width + errors.width_gain * (truth.widths - errors.mean_width)
        estimates = {
            "points": truth.points + scales[..., None] * errors.point_errors[frames],
            "presence": errors.presence[frames],
            "widths": expected_widths + scales * errors.width_residuals[frames],
            "features": errors.features[frames],
            "part_depth": np.repeat(truth.part_depth + errors.depth_offsets[frames], truth.points.shape[1], axis=1),
        }
        return [
            {name: values[:, camera].astype(np.float32) for name, values in estimates.items()}
            for camera in range(truth.points.shape[1])
        ]
