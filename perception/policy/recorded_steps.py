"""Replays recorded episodes through a policy's perception and interface, to get what its actor would have observed.

In shapes, T is an episode's control steps and J the joints.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perception.console import track
from perception.encoder.visuomotor import Encoding, VisuomotorEncoder
from perception.errors import require
from perception.formats.calibrations import Calibration
from perception.formats.joint_logs import JointLog
from perception.formats.lerobot.dataset import Episode, LeRobotDataset
from perception.formats.lerobot.frames import episodes_with_frames, read_episode_frames
from perception.policy.interface import ArmInterface
from perception.policy.pixel_actor import encoder_inputs
from perception.robot.envs.pixel_episodes import encode_frames
from perception.robot.model.workcell import Workcell
from perception.runtime.control.controller import observe_pose
from perception.runtime.control.held_pose import HeldPose
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimator import PoseEstimator

Perception = Callable[[np.ndarray, Sequence[Iterator[np.ndarray]]], Iterator[dict[str, Tensor]]]
"""From joint positions (T, J) and each camera's frames at the policy's camera rate, to its inputs at each step."""


@dataclass(frozen=True)
class RecordedSteps:
    """The n steps of one episode at which the policy would have acted."""

    observations: Tensor
    """(n, observation size)"""
    actions: Tensor
    """(n, J) those that give the recorded targets, as nearly as the policy's longest step allows."""
    succeeded: bool | None


def pose_perception(
    estimator: PoseEstimator, workcell: Workcell, calibration: Calibration, interface: ArmInterface
) -> Perception:
    task = interface.task

    def perceive(joints: np.ndarray, frames: Sequence[Iterator[np.ndarray]]) -> Iterator[dict[str, Tensor]]:
        held_pose = HeldPose(1)
        for step, positions in enumerate(joints):
            if step % task.steps_per_frame == 0:
                rgb = next(frames[0])
                camera = CameraFrame(rgb, "rgb").scaled_intrinsics(calibration.camera)
                base_from_camera = workcell.base_from_mount(positions[None])[0] @ calibration.mount_from_camera
                estimate = observe_pose(estimator, rgb, camera, base_from_camera, workcell.known_table, False).estimate
                if estimate is not None:
                    base_from_part = base_from_camera @ estimate.camera_from_part
                    held_pose.update(np.zeros(1, int), base_from_part[None], np.array([estimate.inlier_score]))
            yield {name: torch.from_numpy(value) for name, value in held_pose.policy_inputs(positions[None]).items()}
            held_pose.wait(1 / task.control_hz)

    return perceive


def pixel_perception(encoder: VisuomotorEncoder, interface: ArmInterface) -> Perception:
    def encode(rgb: np.ndarray, camera_index: int) -> Encoding:
        fields = encode_frames(encoder, rgb[None], np.zeros(0), camera_index)
        return Encoding(*(torch.from_numpy(fields[name]) for name in Encoding._fields))

    def perceive(joints: np.ndarray, frames: Sequence[Iterator[np.ndarray]]) -> Iterator[dict[str, Tensor]]:
        for step, positions in enumerate(joints):
            if step % interface.task.steps_per_frame == 0:
                images = [next(camera) for camera in frames]
                encodings = [encode(rgb, index) for index, rgb in enumerate(images)]
                estimates = encoder_inputs(encodings, encoder.spec, [torch.from_numpy(rgb[None]) for rgb in images])
            yield estimates | {"joints": torch.tensor(positions[None], dtype=torch.float32)}

    return perceive


def replay_episodes(
    dataset: LeRobotDataset,
    logs: Sequence[JointLog],
    cameras: Sequence[str],
    perceive: Perception,
    interface: ArmInterface,
) -> list[RecordedSteps]:
    """`logs` are the dataset's episodes in the model's frame. Those that never show the part are left out."""
    with_frames = set.intersection(
        *({episode.index for episode in episodes_with_frames(dataset, camera)} for camera in cameras)
    )
    usable = [
        (episode, log) for episode, log in zip(dataset.episodes, logs, strict=True) if episode.index in with_frames
    ]
    replayed = [
        _replay(dataset, episode, log, cameras, perceive, interface)
        for episode, log in track(usable, "Replaying the episodes", len(usable))
    ]
    seen = [steps for steps in replayed if len(steps.actions)]
    require(
        2 * len(seen) > len(replayed),
        f"The encoder finds the part in only {len(seen)} of {len(replayed)} episodes. Check the camera's name, or "
        f"first adapt the encoder to them, with --real {dataset.folder}.",
    )
    return seen


@torch.no_grad()
def _replay(
    dataset: LeRobotDataset,
    episode: Episode,
    log: JointLog,
    cameras: Sequence[str],
    perceive: Perception,
    interface: ArmInterface,
) -> RecordedSteps:
    task = interface.task
    times = np.arange(round(log.time[-1] * task.control_hz) + 1) / task.control_hz
    rows = (np.searchsorted(log.time, times + 0.5 / dataset.fps) - 1).clip(0)
    frames = [read_episode_frames(dataset, camera, episode, rows[:: task.steps_per_frame]) for camera in cameras]
    joints = torch.tensor(log.position[rows, None], dtype=torch.float32)
    targets = torch.tensor(log.command[rows, None], dtype=torch.float32)

    history = torch.zeros(1, interface.history_size)
    observations = []
    actions = []
    is_seen = []
    for step, inputs in enumerate(perceive(log.position[rows], frames)):
        observations.append(interface.observe(inputs, history))
        actions.append(interface.action_for(targets[step], joints[step], history))
        _, history = interface.joint_targets(actions[-1], inputs, history)
        is_seen.append(interface.estimated_goal(inputs, history)[1])
    acts = torch.cat(is_seen)
    return RecordedSteps(torch.cat(observations)[acts], torch.cat(actions)[acts], episode.succeeded)
