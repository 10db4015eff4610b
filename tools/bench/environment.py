"""The policy's environment, with all randomization on, against the `mujoco.batch` steps inside it."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from mujoco.batch import Batch
from timing import timed_calls

from perception.policy.config import make_policy_config
from perception.policy.setup import make_environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.tasks import TASKS
from perception.scene.assets import load_mesh

_EPISODES = 3


def rates(task: str, options: argparse.Namespace) -> tuple[float, float]:
    """Control steps a second, summed over the environments: of the whole step, and of the physics alone."""
    values = {
        "task": {"name": task},
        "workcell": {"robot": options.robot},
        "randomization": {"mode": "adaptive"},
        "memory": "history",
        "physics": "batch",
    }
    config = make_policy_config(values, task)
    workcell = lay_out_workcell(config.workcell, config.task, load_mesh(options.mesh))
    env = make_environment(config, workcell, PerceptionNoiseModel(), options.num_envs, np.random.default_rng(0))
    env.restart(staggered=True)
    steps = _EPISODES * config.task.steps
    step_seconds = 0.0
    with timed_calls(Batch, "step") as physics_calls:
        for _ in range(steps):
            actions = torch.from_numpy(env.episodes.environment.expert_actions()).float()
            started = time.perf_counter()
            env.step(actions)
            step_seconds += time.perf_counter() - started
    physics_seconds = sum(call.seconds for call in physics_calls)
    return steps * options.num_envs / step_seconds, steps * options.num_envs / physics_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--robot", type=Path)
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--num-envs", "--arms", type=int, default=256)
    options = parser.parse_args()
    for task in TASKS:
        ours, bare = rates(task, options)
        print(f"{task}: {ours:,.0f} steps/s. mujoco.batch alone: {bare:,.0f}/s. Ratio {ours / bare:.2f}.")


if __name__ == "__main__":
    main()
