"""The poses that a workcell dataset shows: moments from episodes of a noisy scripted expert, or random ones."""

from dataclasses import replace

import numpy as np

from perception.robot.envs.environment import Environment
from perception.robot.envs.workcell_state import WorkcellPoses, poses_of
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import Ranges, as_bounds, sample_dynamics
from perception.robot.tasks import Task
from perception.scene.config import PixelRanges

# With late commands, a noisy expert would seldom get far enough to show the end of its task.
_DYNAMICS = Ranges(action_delay=(0.0, 0.02))
_NOISE_SECONDS = 0.25  # The time over which the noise on the actions stays correlated.
_MIN_GOAL_ERROR = 0.1  # Diameters. The most is the region's diagonal.
_MISTAKE_DURATION = (0.25, 1.1)  # Fractions of the episode.
_TIME_EXPONENT = 1.4  # It favours early moments, since an expert spends the end of an episode standing still.

_JOINT_SPREAD = 0.4  # Radians each way, of a random pose near home.
_WRIST_CAMERA_JOINT_SPREAD = 0.15  # Less, so that a camera on the arm keeps the region in view.


def demonstration_poses(
    workcell: Workcell, task: Task, episodes: int, ranges: PixelRanges, rng: np.random.Generator
) -> WorkcellPoses:
    """Simulates `episodes`, and returns `ranges.frames_per_episode` moments of each in a random order.

    Each episode has its own dynamics and noise. In some, the expert at first takes the part to be somewhere else. That
    gives near misses, failed grasps and recoveries, and keeps the arm's pose from giving away the part's.
    """
    env_ids = np.arange(episodes)
    environment = Environment(workcell, replace(task, actions="integrated"), episodes, rng)
    dynamics = sample_dynamics(np.tile(as_bounds(_DYNAMICS), (episodes, 1, 1)), len(workcell.home), rng)
    environment.reset(env_ids, np.array([workcell.place_part(rng) for _ in env_ids]), dynamics)

    noise_levels = rng.uniform(*ranges.action_noise, (episodes, 1))
    noise_memory = np.exp(-1 / (_NOISE_SECONDS * task.control_hz))
    noise = rng.normal(size=environment.joints.shape)
    goal_errors = _sample_goal_errors(environment, ranges.goal_error_prob, rng)
    mistake_steps = rng.uniform(*_MISTAKE_DURATION, (episodes, 1)) * task.steps
    moments = (rng.random((episodes, ranges.frames_per_episode)) ** _TIME_EXPONENT * (task.steps + 1)).astype(int)

    kept = []
    for step in range(moments.max() + 1):
        kept.append(poses_of(environment, np.nonzero(moments == step)[0]))
        actions = _expert_actions(environment, goal_errors * (step < mistake_steps))
        noise = noise_memory * noise + np.sqrt(1 - noise_memory**2) * rng.normal(size=noise.shape)
        actions = (actions + noise_levels * noise).clip(-1, 1)
        environment.step(environment.targets_for(actions))
    return WorkcellPoses.concatenate(kept).select(rng.permutation(moments.size))


def random_poses(workcell: Workcell, count: int, rng: np.random.Generator) -> WorkcellPoses:
    """The part anywhere in the region, and the arm near its home pose."""
    arm = workcell.arm
    has_wrist_camera = any(mounted.link for mounted in workcell.cameras)
    spread = _WRIST_CAMERA_JOINT_SPREAD if has_wrist_camera else _JOINT_SPREAD
    joints = arm.clip_to_limits(workcell.home + rng.uniform(-spread, spread, (count, len(arm.units))) * arm.units)
    positions = rng.uniform(workcell.region[0], workcell.region[1], (count, 2))
    base_from_part = np.array([workcell.place_part(rng, position) for position in positions])
    return WorkcellPoses(joints, base_from_part, np.ones(count), workcell.sample_object_poses(count, rng))


def _sample_goal_errors(environment: Environment, prob: float, rng: np.random.Generator) -> np.ndarray:
    """(N, 2) metres from the part to where the expert takes it to be, which is in or near the region."""
    workcell = environment.workcell
    count = environment.num_envs
    diameter = workcell.part.diameter
    max_error = np.linalg.norm(np.ptp(workcell.region, axis=0)) + diameter
    lengths = np.exp(rng.uniform(np.log(_MIN_GOAL_ERROR * diameter), np.log(max_error), (count, 1)))
    angles = rng.uniform(0, 2 * np.pi, count)
    centres = environment.part_centres[:, :2]
    goals = centres + lengths * np.column_stack([np.cos(angles), np.sin(angles)])
    goals = goals.clip(workcell.region[0] - diameter / 2, workcell.region[1] + diameter / 2)
    return (goals - centres) * (rng.random((count, 1)) < prob)


def _expert_actions(environment: Environment, goal_errors: np.ndarray) -> np.ndarray:
    """What the expert would do if the part were `goal_errors` (N, 2) from where it is."""
    true_poses = environment.base_from_part
    environment.base_from_part = true_poses.copy()
    environment.base_from_part[:, :2, 3] += goal_errors
    actions = environment.expert_actions(compensate_delay=True)
    environment.base_from_part = true_poses
    return actions
