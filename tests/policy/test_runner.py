import numpy as np
import pytest
import torch

from perception.policy.actor import Interface, Policy
from perception.policy.config import make_policy_config
from perception.policy.distributed import DistributedContext
from perception.policy.runner import Runner
from perception.policy.setup import make_environment
from perception.robot.envs.perception_noise import PerceptionNoiseModel


def make_runner(values, workcell):
    """Returns a seeded runner with perfect perception, and its environment."""
    config = make_policy_config(values | {"physics": "batch"}, "test")
    torch.manual_seed(0)
    env = make_environment(config, workcell, PerceptionNoiseModel(), config.ppo.num_envs, np.random.default_rng(0))
    return Runner(config, env, DistributedContext()), env


@pytest.mark.parametrize("memory", ["history", "recurrent"])
def test_the_exported_module_acts_as_the_trained_actor_across_episodes(memory, workcell):
    values = {"memory": memory, "iterations": 1, "ppo": {"num_envs": 8, "hidden": [32]}, "task": {"seconds": 0.5}}
    runner, env = make_runner(values, workcell)
    list(runner.run())
    actor = runner.student.actor
    interface = Interface(workcell, env.task, memory)
    policy = Policy(interface, [32], actor.state_dict())

    env.restart(staggered=False)
    actor.reset()
    state = torch.zeros(env.num_envs, policy.state_size)
    with torch.no_grad():
        for _ in range(env.task.steps + 4):
            inputs = env.policy_inputs()
            actions = actor(env.get_observations())
            expected_targets, _ = interface.joint_targets(actions, inputs, state[:, : interface.history_size])
            targets, state = policy(**inputs, state=state)
            assert targets.numpy() == pytest.approx(expected_targets.numpy(), abs=1e-5)

            _, _, dones, _ = env.step(actions)
            actor.reset(dones)
            state[dones] = 0


def test_stored_bounds_are_read_by_key_in_any_order(workcell):
    values = {"iterations": 2, "ppo": {"num_envs": 8}, "randomization": {"mode": "adaptive"}, "task": {"seconds": 0.2}}
    first, _ = make_runner(values, workcell)
    list(first.run())
    state = first.state()
    assert state["bounds"]["tally"].any()

    second, _ = make_runner(values, workcell)
    second.resume(state | {"bounds": dict(reversed(state["bounds"].items()))})
    torch.testing.assert_close(second.state()["bounds"], state["bounds"], rtol=0, atol=0)


@pytest.mark.e2e
def test_ppo_learns_to_reach(workcell):
    runner, _ = make_runner({"iterations": 60}, workcell)
    list(runner.run())
    success_percent = runner.success_percent["policy"]
    assert np.mean(success_percent[:3]) < 5
    assert np.mean(success_percent[-10:]) > 30


@pytest.mark.e2e
def test_imitation_teaches_a_lift(lift_workcell):
    values = {
        "task": {"name": "lift"},
        "iterations": 1,
        "distil": {"iterations": 110},
        "ppo": {"num_envs": 64},
        "randomization": {"mode": "none"},
    }
    runner, _ = make_runner(values, lift_workcell)
    list(runner.run())
    assert np.mean(runner.success_percent["imitation"][-15:]) > 30
