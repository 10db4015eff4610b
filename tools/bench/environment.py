"""The policy's environment, with all randomization on, against the `mujoco.batch` steps inside it."""

import argparse
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from mujoco.batch import Batch

from perception.policy.config import make_policy_config
from perception.policy.setup import make_environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.tasks import TASKS
from perception.scene.assets import load_mesh


def rates(task: str, options: argparse.Namespace) -> tuple[float, float]:
    """Control steps a second, summed over the arms: of the environment, and of the physics alone."""
    values = {"task": {"name": task}, "cell": {"robot": options.robot}, "randomization": {"mode": "adaptive"}}
    config, rng = make_policy_config(values | {"memory": "history", "physics": "batch"}, task), np.random.default_rng(0)
    workcell = lay_out_workcell(config.workcell, config.task, load_mesh(options.mesh))
    env = make_environment(config, workcell, PerceptionNoiseModel(), options.arms, rng)
    env.restart(staggered=True)
    step, physics, whole, count = Batch.step, [], [], 3 * config.task.steps

    def timed(*arguments: Any, **named: Any) -> None:
        started = time.perf_counter()
        step(*arguments, **named)
        physics.append(time.perf_counter() - started)

    with mock.patch.object(Batch, "step", timed):
        for _ in range(count):
            actions = torch.from_numpy(config.task.expert_actions(env.episodes.environment)).float()
            started = time.perf_counter()
            env.step(actions)
            whole.append(time.perf_counter() - started)
    return count * options.arms / sum(whole), count * options.arms / sum(physics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--robot", type=Path)
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--arms", type=int, default=256)
    options = parser.parse_args()
    for task in TASKS:
        ours, bare = rates(task, options)
        print(f"{task}: {ours:,.0f} steps/s. mujoco.batch alone: {bare:,.0f}/s. Ratio {ours / bare:.2f}.")


if __name__ == "__main__":
    main()
