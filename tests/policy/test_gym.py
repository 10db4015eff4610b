import gymnasium
import numpy as np
import pytest

import perception
from perception.errors import UserError
from perception.robot.tasks import TASKS


def make_env(task, config, version=1, **arguments):
    name = f"perception.policy.gym:sim2real/{task.title()}-v{version}"
    return gymnasium.make_vec(name, 3, config=config, **arguments)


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


@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_version_0_keeps_the_actions_and_dynamics_that_it_was_released_with():
    old, new = (make_env("lift", {"physics": "batch"}, version)._config for version in (0, 1))
    assert (old.task.actions, new.task.actions) == ("relative", "integrated")
    assert (old.workcell.servo, new.workcell.servo) == ("file", "auto")
    assert old.randomization.ranges.action_delay == (0, 0.08)
    assert new.randomization.ranges.action_delay == (0.015, 0.14)


@pytest.mark.parametrize("workcell_key", ["workcell", "cell"])
def test_the_config_takes_either_spelling(workcell_key):
    env = make_env("reach", {workcell_key: {"control_hz": 10}, "task": {"seconds": 0.1}, "physics": "batch"})
    _, _, _, truncated, _ = env.step(env.action_space.sample())
    assert truncated.all()  # At the default 20 Hz, the episode would have two steps.


TINY_SCENE = {"pixels": {"width": 64}, "materials": {"texture_count": 4}}
SHORT = {"task": {"seconds": 0.2}, "physics": "batch"}


def test_image_observations_have_each_camera_and_repeat_with_the_seed():
    config = SHORT | {"workcell": {"more_mounts": [{"position": [0.3, 0.5, 0.4]}]}}
    env = make_env("reach", config, observation="pixels", scene=TINY_SCENE)
    first, _ = env.reset(seed=1)
    assert first["images"].shape == first["images_1"].shape == (3, 48, 64, 3)
    assert not np.array_equal(first["images"], first["images_1"])
    assert np.array_equal(first["images"], env.render())
    assert np.array_equal(first["images"], env.reset(seed=1)[0]["images"])

    for _ in range(4):
        observations, _, _, truncated, info = env.step(np.ones(env.action_space.shape))
        assert observations in env.observation_space
    assert truncated.all()
    assert info["final_obs"][0] in env.single_observation_space
    assert not np.array_equal(info["final_obs"][0]["images"], observations["images"][0])


def test_feature_observations_are_the_encoders_features_of_the_frames(released):
    checkpoint = released / "run/encoder/best.ckpt"
    env = make_env("reach", SHORT | {"memory": "none"}, observation="features", encoder=checkpoint, scene=TINY_SCENE)
    observations, _ = env.reset(seed=0)
    features = perception.load_encoder(checkpoint)(np.array(env.render())).numpy()
    num_joints = env.single_action_space.shape[0]
    num_proprioceptive = num_joints + num_joints + 3  # The readings, their targets' leads, and the tool's.
    assert observations.shape == (3, features.shape[1] + num_proprioceptive)
    assert np.allclose(observations[:, :-num_proprioceptive], features, atol=1e-5)
    assert env.step(env.action_space.sample())[0] in env.observation_space


def test_rendering_shows_the_motion_and_does_not_change_the_episodes():
    config = SHORT | {"randomization": {"mode": "fixed"}}
    watched = make_env("reach", config, scene=TINY_SCENE, render_mode="rgb_array")
    unwatched = make_env("reach", config)
    watched.reset(seed=0)
    unwatched.reset(seed=0)
    frames = []
    for _ in range(6):
        frames.append(watched.render())
        actions = np.ones(watched.action_space.shape)
        assert np.array_equal(watched.step(actions)[0], unwatched.step(actions)[0])
    assert [frame.shape for frame in frames[0]] == [(48, 64, 3)] * 3
    changed = (np.array(frames[:5]) != frames[0]).any(axis=-1).mean(axis=(1, 2, 3))
    assert 0 < changed[3] < 0.3  # The arm has moved.
    assert changed[4] > 0.8  # A new episode has a new appearance.


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"ppo": {"num_envs": 8}}, {}, "would ignore ppo"),
        ({"seed": 1}, {}, r"reset\(seed="),
        ({"encoder": "best.ckpt"}, {}, 'needs observation="features"'),
        ({"task": {"name": "lift"}}, {}, "this environment is for reach"),
        ({"workcell": {"more_mounts": [{"position": [1, 0, 1]}]}}, {}, "more_mounts would be ignored"),
        ({"randomisation": {}}, {}, "Did you mean randomization"),
        ({}, {"observation": "images"}, "Choose among pose, pixels, features"),
        ({}, {"observation": "features"}, "needs an encoder"),
        ({"dataset": "frames"}, {"observation": "pixels", "mesh": "part.ply"}, "Leave out mesh"),
        ({}, {"render_mode": "human"}, "rgb_array"),
    ],
)
def test_what_would_be_ignored_is_refused(config, arguments, message):
    with pytest.raises(UserError, match=message):
        make_env("reach", config, **arguments)
