import cv2
import numpy as np
import pytest
import torch

from perception.formats.migrations import upgrade_checkpoint
from perception.geometry.drawing import GREEN
from perception.policy.actor import Interface, Policy
from perception.policy.config import make_policy_config
from perception.policy.distributed import DistributedContext
from perception.policy.runner import Runner
from perception.policy.setup import make_environment
from perception.policy.videos import VideoWriter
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


SHORT_LIFT = {"task": {"name": "lift", "seconds": 0.5}, "distil": {"iterations": 1}, "ppo": {"num_envs": 4}}


def actor_changes(runner):
    """Runs the runner, and returns whether each iteration of the policy's PPO changed the actor's layers."""
    changes = []
    before = None
    for log in runner.run():
        after = torch.nn.utils.parameters_to_vector(runner.student.actor.mlp.parameters()).detach().clone()
        if log.stage == "policy":
            changes.append(not torch.equal(before, after))
        before = after
    return changes


def test_ppo_updates_an_imitation_trained_actor_however_short_the_training(lift_workcell):
    runner, _ = make_runner(SHORT_LIFT | {"iterations": 4}, lift_workcell)
    assert actor_changes(runner) == [False, False, True, True]


def test_a_training_from_an_earlier_release_keeps_its_frozen_period(lift_workcell):
    first, _ = make_runner(SHORT_LIFT | {"iterations": 4}, lift_workcell)
    state = first.state()
    del state["critic_warm_up"]
    resumed, _ = make_runner(SHORT_LIFT | {"iterations": 4}, lift_workcell)
    resumed.resume(upgrade_checkpoint(state | {"kind": "policy", "config": {}}))
    assert actor_changes(resumed) == [False] * 4


@pytest.mark.parametrize("memory", ["none", "recurrent"])
def test_the_logged_kl_grows_with_the_update(memory, workcell):
    kls = []
    for learning_rate in (1e-5, 1e-2):
        ppo = {"num_envs": 8, "hidden": [16], "learning_rate": learning_rate}
        runner, _ = make_runner({"iterations": 1, "memory": memory, "ppo": ppo}, workcell)
        runner.student.actor.obs_normalizer.eval()  # Its first update would move the actor more than PPO does.
        (log,) = runner.run()
        kls.append(log.update.statistics["Model/kl"])
    assert 0 < 2 * kls[0] < kls[1]


def test_reward_weights_scale_the_logged_terms(workcell):
    logs = []
    for weights in ({}, {"near": 3.0, "calm": 0.0}):
        runner, _ = make_runner(
            {"iterations": 1, "ppo": {"num_envs": 4}, "task": {"reward_weights": weights}}, workcell
        )
        logs += runner.run()
    default, changed = (log.rewards for log in logs)
    assert default["calm"] < 0
    assert changed == pytest.approx(default | {"near": 3 * default["near"], "calm": 0})


def test_a_video_is_written_of_a_whole_episode(workcell, tmp_path):
    values = {"iterations": 4, "videos": 2, "ppo": {"num_envs": 4}, "task": {"seconds": 0.4}}
    runner, env = make_runner(values, workcell)
    logs = [log for log in runner.run() if log.episode]
    assert [log.iteration for log in logs] == [2, 4]
    assert len(logs[0].episode.steps) == env.task.steps

    strip = VideoWriter(workcell, env.task.control_hz, tmp_path).write(logs[0].episode, "policy", 2)
    assert cv2.VideoCapture(str(tmp_path / "policy_0002.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 4
    is_goal_marker = (strip[:300] == GREEN).all(axis=-1)  # Above the legend.
    assert is_goal_marker.any()
