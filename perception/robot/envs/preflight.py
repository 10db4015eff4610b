"""What is tried before training: the task's script, and the encoder on frames of the cell."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from perception.console import say, track
from perception.errors import require
from perception.geometry.poses import transform
from perception.robot.envs.environment import Environment
from perception.robot.envs.perception_noise import FAR, PerceptionNoiseModel, situations
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.runtime.control.controller import observe_pose
from perception.runtime.pose.estimator import PoseEstimator

_TRIALS, _MIN_SUCCESS = 48, 0.6


def expert_rollout(workcell: Workcell, task: Task, count: int, rng: np.random.Generator) -> Iterator[Environment]:
    """A scripted episode in each of `count` nominal cells. Yields before each step, and at the end."""
    environment = Environment(workcell, task, count, rng)
    environment.reset(np.arange(count), np.array([workcell.place_part(rng) for _ in range(count)]))
    for _ in range(task.steps):
        yield environment
        targets = environment.joints + task.expert_actions(environment) * task.longest_steps(workcell.arm)
        environment.step(targets.clip(*workcell.arm.limits.T))
    yield environment


def check_expert(workcell: Workcell, task: Task) -> float:
    """The share of episodes that it completes, knowing the truth. Where a script cannot, PPO will not either."""
    *_, environment = expert_rollout(workcell, task, _TRIALS, np.random.default_rng(0))
    share = float(task.succeeded(environment).mean())
    require(
        share >= _MIN_SUCCESS,
        f"A scripted {task.name} works in only {share:.0%} of {_TRIALS} tries, so training would be wasted. "
        "Check workcell.gripper, workcell.part_mass, workcell.friction and workcell.actuators, or give task.seconds more time.",
    )
    return share


def _moments(stage: WorkcellRenderer, task: Task, count: int, rng: np.random.Generator) -> list[tuple[Any, ...]]:
    """The part's pose, the joints and the situation of each, with the situations equally often."""
    if not task.grasps:
        return [(stage.workcell.place_part(rng), stage.near_home(rng), FAR) for _ in range(count)]
    met = [
        moment
        for it in expert_rollout(stage.workcell, task, count, rng)
        for moment in zip(it.base_from_part.copy(), it.joints, situations(it), strict=True)
    ]
    kinds = np.array([moment[2] for moment in met])
    chances = 1 / np.bincount(kinds)[kinds]
    return [met[at] for at in rng.choice(len(met), count, replace=False, p=chances / chances.sum())]


def measure_perception_noise(
    estimator: PoseEstimator, stage: WorkcellRenderer, task: Task, frames: int, rng: np.random.Generator
) -> PerceptionNoiseModel:
    workcell, moments = stage.workcell, _moments(stage, task, frames, rng)
    errors, turns, confidences = np.zeros((frames, 3)), np.zeros((frames, 3)), np.zeros(frames)
    for index, (pose, joints, _) in track(enumerate(moments), "Measuring the encoder's errors", frames):
        rgb, eye = stage.render(stage.sample_scene(pose, rng), pose, joints, rng).rgb, workcell.base_from_camera(joints)
        estimate = observe_pose(estimator, rgb, workcell.camera, eye, workcell.known_table, False).estimate
        if estimate is not None:
            seen = eye @ estimate.camera_from_part
            errors[index] = transform(seen, workcell.part.centre) - transform(pose, workcell.part.centre)
            turns[index] = Rotation.from_matrix(pose[:3, :3].T @ seen[:3, :3]).as_rotvec()
            confidences[index] = estimate.confidence
    kinds = np.array([moment[2] for moment in moments], int)
    clear = confidences[kinds == FAR] > 0
    if 2 * clear.sum() < len(clear):
        say(
            f"The encoder found the part in only {clear.sum()} of {len(clear)} frames of the cell, so the policy will "
            "often fail. Train the encoder for longer, with more --minutes or trainer.max_steps."
        )
    return (
        PerceptionNoiseModel(errors, confidences, turns, kinds)
        if task.grasps
        else PerceptionNoiseModel(errors, confidences)
    )
