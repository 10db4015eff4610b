"""`sim2real record`: simulated episodes of a policy's task, as a LeRobot dataset."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.console import Progress, say
from perception.errors import require
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.cameras import write_camera
from perception.formats.configs import build
from perception.formats.files import locked, sha256
from perception.formats.lerobot.writer import LeRobotWriter, RecordedEpisode, lerobot_units
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.scene.config import SceneConfig

Actor = Callable[[PixelEpisodes], np.ndarray]
"""Gives the joint targets (N, J) at each step of one batch of episodes."""

_RECORDING_STREAM = 15
_MAX_WIDTH = 2048
_EPISODES_PER_BATCH = 10  # Changing it would change what a seed gives.
_EXPERT_NOISE = 0.15  # Of an action. A demonstration that strays also shows how to come back.


def record_episodes(
    path: Path, count: int, out: Path, by_expert: bool = False, width: int | None = None, seed: int = 0
) -> None:
    """Adds episodes to `out` until it has `count`. They have the policy's own workcell and randomization.

    Args:
        path: The policy's ONNX file.
        count: The number of episodes.
        out: The dataset's folder.
        by_expert: Whether the task's scripted expert acts, in place of the policy.
        width: Of the frames, in pixels. By default, as the policy reads them.
        seed: Decides the episodes.
    """
    policy = StoredPolicy(path)
    require(
        by_expert or policy.opened.reads_pixels,
        f"{path} reads poses, and only a pixel policy can be recorded. Add --expert.",
    )
    require(
        not by_expert or policy.task.has_expert(),
        f"The task {policy.task.name} has no scripted expert. Leave out --expert.",
    )
    stored_scene = policy.metadata.get("appearance", {}).get("scene", {})  # type: ignore[attr-defined]
    scene = build(SceneConfig, stored_scene, str(path))
    camera = policy.workcell.camera
    width = width or (scene.pixels.width if policy.opened.reads_pixels else camera.width)
    require(width <= _MAX_WIDTH, f"Frames of {width} pixels are too wide. Give --width {_MAX_WIDTH} or less.")
    size = (2 * round(width / 2), 2 * round(width * camera.height / camera.width / 2))  # H.264 needs even sides.
    origin = {"simulated": True, "policy_sha256": sha256(path), "expert": by_expert, "size": size, "seed": seed}
    if by_expert:  # A pose policy's own camera rate would make a slide show.
        policy.task = replace(policy.task, camera_hz=policy.task.control_hz)
    with locked(out):
        writer = open_writer(out, policy, origin)
        write_camera(out / "camera.json", policy.workcell.camera.resized(*size))
        if writer.episode_count:
            say(f"{out} has {writer.episode_count} episodes already.")
        with Progress("Recording", count, min(writer.episode_count, count)) as progress:
            while writer.episode_count < count:
                batch, done = divmod(writer.episode_count, _EPISODES_PER_BATCH)
                rng = np.random.default_rng([seed, _RECORDING_STREAM, batch])
                renderer = BatchRenderer(policy.workcell, scene, _EPISODES_PER_BATCH, rng, size=size)
                episodes = PixelEpisodes(
                    policy.environment(_EPISODES_PER_BATCH, rng), renderer, policy.randomizer(), rng
                )
                actor = noisy_expert(rng) if by_expert else policy_actor(policy)
                for episode in record_batch(episodes, actor)[done : done + count - writer.episode_count]:
                    writer.add(episode)
                progress.update(writer.episode_count)


def open_writer(out: Path, policy: StoredPolicy, origin: dict[str, object]) -> LeRobotWriter:
    arm = policy.workcell.arm
    conversions = lerobot_units(arm.joint_names, arm.limits, (arm.units != 1).tolist())
    return LeRobotWriter(out, conversions, policy.task.control_hz, policy.task.name, origin)


def noisy_expert(rng: np.random.Generator) -> Actor:
    def act(episodes: PixelEpisodes) -> np.ndarray:
        environment = episodes.environment
        actions = environment.expert_actions(compensate_delay=True)
        return environment.targets_for((actions + rng.normal(0, _EXPERT_NOISE, actions.shape)).clip(-1, 1))

    return act


def policy_actor(policy: StoredPolicy) -> Actor:
    opened = policy.opened
    state = None

    def act(episodes: PixelEpisodes) -> np.ndarray:
        nonlocal state
        if state is None:
            state = opened.initial_state(episodes.environment.num_envs)
        depths = episodes.depths if opened.reads_depth else None
        step = opened.act_on_frames(
            episodes.frames, episodes.inputs["joints"], state, depths=depths, **episodes.sensor_readings
        )
        state = step.next_state
        return step.joint_targets

    return act


def record_batch(episodes: PixelEpisodes, actor: Actor) -> list[RecordedEpisode]:
    """Runs the episode that each environment has just begun to its end."""
    episodes.outcomes = []
    positions = []
    targets = []
    frames = []
    for _ in range(episodes.environment.task.steps):
        positions.append(episodes.inputs["joints"])
        frames.append(episodes.frames)
        targets.append(actor(episodes))
        episodes.step(targets[-1])
    return [
        RecordedEpisode(
            positions=np.array(positions)[:, index],
            targets=np.array(targets)[:, index],
            frames=[[images[index] for images in camera] for camera in zip(*frames, strict=True)],
            succeeded=outcome.succeeded,
        )
        for index, outcome in enumerate(episodes.outcomes)
    ]
