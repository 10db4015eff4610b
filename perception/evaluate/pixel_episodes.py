"""Scores a pixel policy from its ONNX file alone, in batches of episodes on the held-out simulated camera."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from perception.console import Progress
from perception.errors import require
from perception.evaluate.pixel_pictures import EpisodeRecorder
from perception.evaluate.results import EpisodeScores, PolicyScores
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import policy_scores, score_outcomes
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.robot.sim.dynamics import Ranges
from perception.robot.sim.physics import Backend, PhysicsFactory
from perception.runtime.control.onnx_policy import OpenPolicy, PolicyStep

OnStep = Callable[[PixelEpisodes, PolicyStep], None]
"""Is called at each control step, after the policy has chosen its targets and before the arm moves."""

_SIMULATION_STREAM = 14
_MAX_ENVS = 25


def run_batch(policy: OpenPolicy, episodes: PixelEpisodes, on_step: OnStep | None = None) -> list[Outcome]:
    """Runs the episode that each environment has just begun to its end. The environments then begin their next."""
    episodes.outcomes = []
    state = policy.initial_state(episodes.environment.num_envs)
    for _ in range(episodes.environment.task.steps):
        depths = episodes.depths if policy.reads_depth else None
        step = policy.act_on_frames(
            episodes.frames, episodes.inputs["joints"], state, depths=depths, **episodes.sensor_readings
        )
        if on_step:
            on_step(episodes, step)
        state = step.next_state
        episodes.step(step.joint_targets)
    return episodes.outcomes


def image_size(policy: OpenPolicy) -> tuple[int, int]:
    """The width and height at which a pixel policy's encoder sees its frames."""
    camera = policy.cameras[0]["camera"]
    return camera["width"], camera["height"]


class PixelTrials:
    """Runs `count` episodes of a pixel policy at a time, on the held-out simulated camera.

    Args:
        shuffled: Whether each episode is shown the frames of another.
        part_poses: `base_from_part` (4, 4) of each episode in turn. By default they are random.
    """

    def __init__(
        self,
        policy: StoredPolicy,
        count: int,
        rng: np.random.Generator,
        shuffled: bool = False,
        part_poses: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._policy = policy
        self._count = count
        self._batches = math.ceil(count / _MAX_ENVS)
        num_envs = math.ceil(count / self._batches)
        self.episodes = PixelEpisodes(
            policy.environment(num_envs, rng),
            BatchRenderer(policy.workcell, None, num_envs, rng, size=image_size(policy.opened)),
            policy.randomizer(),
            rng,
            shuffled=shuffled,
            part_poses=None if part_poses is None else np.array(part_poses),
        )

    @property
    def steps(self) -> int:
        """The number of batched control steps in `run`."""
        return self._batches * self._policy.task.steps

    def run(self, on_step: OnStep | None = None) -> list[Outcome]:
        outcomes = []
        for _ in range(self._batches):
            outcomes += run_batch(self._policy.opened, self.episodes, on_step)
        return outcomes[: self._count]

    def score(self, ranges: Ranges) -> EpisodeScores:
        """Runs new episodes, with their dynamics drawn from `ranges`."""
        self.episodes.randomizer = self._policy.randomizer(ranges)
        self.episodes.restart()
        return score_outcomes(self.run())


def score_pixel_policy(
    path: Path,
    episodes: int,
    seed: int = 0,
    overlays: Path | None = None,
    pictures: int = 20,
    video: Path | None = None,
    physics: Backend | PhysicsFactory = "batch",
) -> PolicyScores:
    """Runs episodes with the dynamics randomization of training. As a control, it runs them on each other's frames.

    Args:
        path: The pixel policy's ONNX file.
        episodes: The number of episodes to score.
        seed: Decides the part's poses, the scenes and the dynamics.
        overlays: A folder for a summary picture of each of the first episodes.
        pictures: How many episodes get such a picture. They are all of the first batch.
        video: An MP4 file of the first few episodes, as the policy saw them.
        physics: The simulator.
    """
    require(episodes >= 2, f"--episodes is {episodes}. The control needs at least 2.")
    policy = StoredPolicy(path, physics)
    require(policy.opened.reads_pixels, f"{path} reads poses. Give a policy trained with --observation pixels.")
    part_rng, *trial_rngs = np.random.default_rng([seed, _SIMULATION_STREAM]).spawn(3)
    part_poses = [policy.workcell.place_part(part_rng) for _ in range(episodes)]

    recorder = EpisodeRecorder(policy, pictures if overlays or video else 0)
    trials = PixelTrials(policy, episodes, trial_rngs[0], part_poses=part_poses)
    outcomes = _run_with_progress(trials, "Running episodes", recorder.record)
    if overlays:
        recorder.write_pictures(overlays, outcomes)
    if video:
        recorder.write_video(video)

    control = PixelTrials(policy, episodes, trial_rngs[1], shuffled=True, part_poses=part_poses)
    return policy_scores(policy, outcomes, _run_with_progress(control, "Running the control"))


def _run_with_progress(trials: PixelTrials, title: str, on_step: OnStep | None = None) -> list[Outcome]:
    steps_done = 0
    with Progress(title, trials.steps) as progress:

        def count_step(episodes: PixelEpisodes, step: PolicyStep) -> None:
            nonlocal steps_done
            steps_done += 1
            progress.update(steps_done)
            if on_step:
                on_step(episodes, step)

        return trials.run(count_step)
