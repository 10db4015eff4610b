"""Preflight checks before a policy is trained: of the scripted expert, and of the encoder on frames of the workcell."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from perception.console import say, track
from perception.errors import require
from perception.geometry.poses import transform
from perception.robot.envs.environment import Environment
from perception.robot.envs.perception_noise import PerceptionNoiseModel, Situation, current_situations
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.envs.workcell_state import poses_of
from perception.robot.model.workcell import Workcell, narrowest_widths
from perception.robot.sim.physics import Backend
from perception.robot.tasks import Task
from perception.runtime.control.controller import observe_pose
from perception.runtime.pose.estimator import PoseEstimator

_EXPERT_EPISODES = 48
_MIN_EXPERT_SUCCESS = 0.6
_SMALL_PART = 0.015  # Metres across.
_METHOD_CHECK_ENVS = 5  # Unlike the other lengths of a state's arrays, so that a wrong axis shows.
_MIN_DETECTION_RATE = 0.5  # With the hand far from the part. Below it, the user is warned.


class _WorkcellState(NamedTuple):
    """What is needed to render one frame, and the situation that the frame shows."""

    base_from_part: np.ndarray
    """(4, 4)"""
    joints: np.ndarray
    """(J,)"""
    situation: int
    base_from_objects: np.ndarray | None = None


def expert_rollout(
    workcell: Workcell, task: Task, num_envs: int, rng: np.random.Generator, physics: Backend = "batch"
) -> Iterator[Environment]:
    """Runs one episode of the scripted expert in each of `num_envs` environments, with nominal dynamics.

    Yields the same `Environment` object before each step, and once more at the end.
    """
    environment = Environment(workcell, task, num_envs, rng, physics)
    base_from_part = np.array([workcell.place_part(rng) for _ in range(num_envs)])
    environment.reset(np.arange(num_envs), base_from_part)
    for _ in range(task.steps):
        yield environment
        environment.step(environment.targets_for(environment.expert_actions()))
    yield environment


def check_task_methods(workcell: Workcell, task: Task) -> None:
    """Calls each of a task's methods once, so that a mistake in a user's own is reported before any training."""
    environment = next(expert_rollout(workcell, task, _METHOD_CHECK_ENVS, np.random.default_rng(0)))
    environment.step(environment.targets_for(environment.expert_actions()))
    environment.rewards()
    environment.succeeded()
    environment.miss()


def check_expert(workcell: Workcell, task: Task) -> float:
    """Returns the scripted expert's success rate, and refuses the workcell if that is low.

    The expert reads the true state, so PPO is not going to succeed where it fails.
    """
    *_, finished = expert_rollout(workcell, task, _EXPERT_EPISODES, np.random.default_rng(0))
    success_rate = float(finished.succeeded().mean())
    require(
        success_rate >= _MIN_EXPERT_SUCCESS,
        f"A scripted {task.name} works in only {success_rate:.0%} of {_EXPERT_EPISODES} tries, so training would be "
        f"wasted. {_likely_cause(workcell)}",
    )
    return success_rate


def _likely_cause(workcell: Workcell) -> str:
    jaws = workcell.arm.jaws
    if jaws is not None:
        width = narrowest_widths(workcell.body).min()
        if width < jaws.gaps[0]:
            return (
                f"The jaws close only to {jaws.gaps[0] * 1000:.0f} mm, and the part is {width * 1000:.0f} mm wide. "
                "Check --units, or use other fingers."
            )
        if workcell.part.diameter < _SMALL_PART:
            return (
                f"The part is only {workcell.part.diameter * 1000:.0f} mm across, and slips from these fingertips. "
                "Check --units, or use finer fingers."
            )
    return (
        "Check workcell.gripper, workcell.part_mass, workcell.friction, workcell.actuators and the task's own keys, "
        "or give task.seconds more time."
    )


def measure_perception_noise(
    estimator: PoseEstimator, renderer: WorkcellRenderer, task: Task, num_frames: int, rng: np.random.Generator
) -> PerceptionNoiseModel:
    """Runs the pose estimator on `num_frames` rendered frames, and records its errors, confidences and misses."""
    workcell = renderer.workcell
    if task.touches_part:
        states = _sample_expert_states(workcell, task, num_frames, rng)
    else:
        states = _sample_states_near_home(renderer, num_frames, rng)

    errors = np.zeros((num_frames, 3))
    rotation_errors = np.zeros((num_frames, 3))
    confidences = np.zeros(num_frames)
    for index, state in track(enumerate(states), "Measuring the encoder's errors", num_frames):
        true_pose = state.base_from_part
        scene = renderer.sample_scene(true_pose, rng)
        rgb = renderer.render(scene, true_pose, state.joints, rng, base_from_objects=state.base_from_objects).rgb
        base_from_camera = workcell.base_from_camera(state.joints)
        estimate = observe_pose(
            estimator, rgb, workcell.camera, base_from_camera, workcell.known_table, with_features=False
        ).estimate
        if estimate is None:
            continue
        estimated_pose = base_from_camera @ estimate.camera_from_part
        errors[index] = transform(estimated_pose, workcell.part.centre) - transform(true_pose, workcell.part.centre)
        rotation_errors[index] = Rotation.from_matrix(true_pose[:3, :3].T @ estimated_pose[:3, :3]).as_rotvec()
        confidences[index] = estimate.inlier_score

    situations = np.array([state.situation for state in states], int)
    _warn_if_rarely_detected(confidences[situations == Situation.FAR])
    if task.touches_part:
        return PerceptionNoiseModel(errors, confidences, rotation_errors, situations)
    return PerceptionNoiseModel(errors, confidences)


def _sample_states_near_home(renderer: WorkcellRenderer, count: int, rng: np.random.Generator) -> list[_WorkcellState]:
    states = []
    for _ in range(count):
        base_from_part = renderer.workcell.place_part(rng)
        joints = renderer.sample_joints_near_home(rng)
        states.append(_WorkcellState(base_from_part, joints, Situation.FAR))
    return states


def _sample_expert_states(workcell: Workcell, task: Task, count: int, rng: np.random.Generator) -> list[_WorkcellState]:
    """States that the scripted expert visits, weighted so that each situation is about equally frequent."""
    visited = []
    for environment in expert_rollout(workcell, task, count, rng):
        poses = poses_of(environment, np.arange(count))
        for index, situation in enumerate(current_situations(environment)):
            joints, base_from_part, _, base_from_objects = (array[index] for array in poses)
            visited.append(_WorkcellState(base_from_part, joints, situation, base_from_objects))
    situations = np.array([state.situation for state in visited])
    weights = 1 / np.bincount(situations)[situations]
    chosen = rng.choice(len(visited), count, replace=False, p=weights / weights.sum())
    return [visited[index] for index in chosen]


def _warn_if_rarely_detected(confidences: np.ndarray) -> None:
    num_detected = np.count_nonzero(confidences > 0)
    if num_detected < _MIN_DETECTION_RATE * len(confidences):
        say(
            f"The encoder detected the part in only {num_detected} of {len(confidences)} frames of the workcell, so "
            "the policy will often fail. Train the encoder for longer, with more --minutes or trainer.max_steps."
        )
