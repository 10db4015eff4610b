import gymnasium
import numpy as np
import pytest

from perception.robot.tasks import TASKS


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_a_seeded_vector_environment_that_resets_itself(task):
    config = {"task": {"seconds": 0.2}, "randomization": {"mode": "fixed"}, "physics": "batch"}
    env = gymnasium.make_vec(f"perception.policy.gym:sim2real/{task.title()}-v0", 3, config=config)
    first, again, other = (env.reset(seed=seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    for step in range(4):
        observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
        assert observation in env.observation_space
        assert (reward.shape, terminated.any(), truncated.all()) == ((3,), False, step == 3)
    assert not np.array_equal(info["final_obs"], observation)
    assert not info["final_info"]["success"].any()
