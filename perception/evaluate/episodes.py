"""Scores policy.onnx in simulation, with the held-out simulated camera and encoder.onnx in the loop."""

from pathlib import Path

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.episode_camera import STEPS_PER_VIDEO_FRAME, EpisodeCamera
from perception.evaluate.results import PolicyScores
from perception.evaluate.rollout import RolloutRunner
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import policy_scores
from perception.formats.images import write_image
from perception.formats.recordings import write_video
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.sim.physics import Backend, PhysicsFactory

_SIMULATION_STREAM = 4
_CAMERA_STREAM = 5
_EPISODES_IN_VIDEO = 3


def score_policy(
    path: Path,
    encoder: Path | None,
    episodes: int,
    seed: int = 0,
    overlays: Path | None = None,
    pictures: int = 20,
    video: Path | None = None,
    physics: Backend | PhysicsFactory = "batch",
) -> PolicyScores:
    """Runs each episode twice: on its own frames, and as a control on the frames of another episode.

    Args:
        path: The policy's ONNX file.
        encoder: The encoder's ONNX file, or None for the one that the policy was trained with.
        episodes: The number of episodes to score.
        seed: Decides the part's poses, the scenes and the dynamics.
        overlays: A folder for a summary picture of each of the first episodes.
        pictures: How many episodes get such a picture.
        video: An MP4 file for the first few episodes.
        physics: The simulator.
    """
    require(episodes >= 2, f"--episodes is {episodes}. The control needs at least 2.")
    policy = StoredPolicy(path, physics)
    task = policy.task
    controller = policy.controller(encoder)
    rng = np.random.default_rng([seed, _SIMULATION_STREAM])
    renderer = WorkcellRenderer(policy.workcell, None, rng)
    runner = RolloutRunner(policy, controller, rng)
    part_poses = [policy.workcell.place_part(rng) for _ in range(episodes)]

    outcomes = []
    control_outcomes = []
    video_frames = []
    for index, base_from_part in track(enumerate(part_poses), "Running episodes", episodes):
        camera = EpisodeCamera(renderer, runner, base_from_part, [seed, _CAMERA_STREAM, index])
        is_in_video = video is not None and index < _EPISODES_IN_VIDEO
        outcome = runner.run(base_from_part, camera.observe, camera.record_video if is_in_video else None)
        outcomes.append(outcome)
        video_frames += camera.video_frames
        if overlays and index < pictures:
            write_image(overlays / f"{index:06d}.jpg", camera.summary_picture(outcome))

        # The control has the part where the next episode has it, and shows the policy this episode's frames.
        next_pose = part_poses[(index + 1) % episodes]
        control_outcomes.append(runner.run(next_pose, camera.replay))

    if video and video_frames:
        write_video(video, video_frames, task.control_hz / STEPS_PER_VIDEO_FRAME)
    return policy_scores(policy, outcomes, control_outcomes)
