import gymnasium
import numpy as np
import pytest

from perception.robot.tasks import TASKS


def make_env(task, config):
    return gymnasium.make_vec(f"perception.policy.gym:sim2real/{task.title()}-v0", 3, config=config)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_a_seeded_vector_environment_that_resets_itself(task):
    env = make_env(task, {"task": {"seconds": 0.2}, "randomization": {"mode": "fixed"}, "physics": "batch"})
    first, _ = env.reset(seed=1)
    same_seed, _ = env.reset(seed=1)
    other_seed, _ = env.reset(seed=2)
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)

    episode_steps = 4
    for step in range(1, episode_steps + 1):
        observations, rewards, terminated, truncated, info = env.step(env.action_space.sample())
        assert observations in env.observation_space
        assert rewards.shape == (3,)
        assert not terminated.any()
        assert truncated.tolist() == [step == episode_steps] * 3
    assert not np.array_equal(info["final_obs"], observations)
    assert not info["final_info"]["success"].any()


@pytest.mark.parametrize("workcell_key", ["workcell", "cell"])
def test_the_config_takes_either_spelling(workcell_key):
    env = make_env("reach", {workcell_key: {"control_hz": 10}, "task": {"seconds": 0.1}, "physics": "batch"})
    _, _, _, truncated, _ = env.step(env.action_space.sample())
    assert truncated.all()  # At the default 20 Hz, the episode would have two steps.
