"""From a config to an environment."""

import numpy as np

from perception.policy.actor import Interface
from perception.policy.config import PolicyConfig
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
    count: int,
    rng: np.random.Generator,
    gpu: int = 0,
) -> TaskEnv:
    names = active_parameters(config.task.grasps, workcell.config.imu)
    world = Environment(workcell, config.task, count, rng, config.physics, gpu)
    episodes = Episodes(world, pose_source, Randomizer(config.randomization, names), rng)
    varied = names if config.randomization.mode != "none" else []
    return TaskEnv(episodes, Interface(workcell, config.task, config.memory), varied)
