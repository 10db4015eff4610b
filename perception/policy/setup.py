"""From a config to an environment."""

import numpy as np

from perception.policy.actor import Interface
from perception.policy.config import PolicyConfig
from perception.policy.vec_env import TaskEnv
from perception.robot.adaptive import Randomizer
from perception.robot.cell import Cell
from perception.robot.dynamics import in_play
from perception.robot.environment import Environment
from perception.robot.episodes import Episodes
from perception.robot.sight import Eyes


def make_environment(
    config: PolicyConfig, cell: Cell, eyes: Eyes, count: int, rng: np.random.Generator, gpu: int = 0
) -> TaskEnv:
    names = in_play(config.task.grasps, cell.config.imu)
    world = Environment(cell, config.task, count, rng, config.physics, gpu)
    episodes = Episodes(world, eyes, Randomizer(config.randomization, names), rng)
    varied = names if config.randomization.mode != "none" else []
    return TaskEnv(episodes, Interface(cell, config.task, config.memory), varied)
