"""Builds the training environment that a policy's config describes."""

import numpy as np

from perception.policy.actor import Interface
from perception.policy.config import PolicyConfig
from perception.policy.sensor_dropout import make_dropout
from perception.policy.vec_env import TaskEnv
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import Episodes
from perception.robot.envs.perception_noise import PoseSource
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import active_parameters
from perception.robot.sim.randomizer import Randomizer


def make_environment(
    config: PolicyConfig,
    workcell: Workcell,
    pose_source: PoseSource,
    num_envs: int,
    rng: np.random.Generator,
    gpu: int = 0,
) -> TaskEnv:
    """`pose_source` gives the part's observed pose. `gpu` is the device's index, for physics that runs on one."""
    parameters = active_parameters(config.task.touches_part, workcell.config.imu)
    environment = Environment(workcell, config.task, num_envs, rng, config.physics, gpu)
    randomizer = Randomizer(config.randomization, parameters)
    episodes = Episodes(environment, pose_source, randomizer, rng)
    interface = Interface(workcell, config.task, config.memory)
    randomized_parameters = [] if config.randomization.mode == "none" else parameters
    return TaskEnv(episodes, interface, randomized_parameters, make_dropout(episodes, config.sensor_dropout, 1, rng))
