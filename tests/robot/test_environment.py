"""The physics of the vectorized environment, its sensors, and the randomization of both."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from perception.geometry.poses import rigid
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import Episodes
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.sensors import DROPPED, Sensors
from perception.robot.sim.dynamics import (
    NOMINAL,
    PARAMETERS,
    RandomizationConfig,
    Ranges,
    active_parameters,
    as_bounds,
    sample_dynamics,
)
from perception.robot.sim.physics import BatchPhysics, fastest
from perception.robot.sim.randomizer import Randomizer
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach

REACH_FROM_HOME = Reach(start_spread=0)


def fixed_ranges(**parameters):
    """Ranges that hold each of `parameters` at one value, and all other parameters at their nominal one."""
    return replace(NOMINAL, **{name: (value, value) for name, value in parameters.items()})


def make_environment(workcell, task=REACH_FROM_HOME, num_envs=1, backend="batch", **parameters):
    """An environment whose dynamics are nominal, except for `parameters`."""
    rng = np.random.default_rng(0)
    environment = Environment(workcell, task, num_envs, rng, backend)
    base_from_part = np.array([workcell.place_part(rng) for _ in range(num_envs)])
    bounds = np.tile(as_bounds(fixed_ranges(**parameters)), (num_envs, 1, 1))
    environment.reset(np.arange(num_envs), base_from_part, sample_dynamics(bounds, len(workcell.home), rng))
    return environment


def make_episodes(workcell, task, rng, **parameters):
    """The episodes of one environment with perfect perception, whose dynamics are nominal except for `parameters`."""
    randomizer = Randomizer(RandomizationConfig("fixed", fixed_ranges(**parameters)), [])
    return Episodes(make_environment(workcell, task), PerceptionNoiseModel(), randomizer, rng)


def step_response(environment, offset, steps):
    """Commands the home pose plus `offset`, and returns the joints' offsets from home (steps, N, J)."""
    home = np.tile(environment.workcell.home, (environment.num_envs, 1))
    offsets = []
    for _ in range(steps):
        environment.step(home + offset)
        offsets.append(environment.joints - home)
    return np.array(offsets)


def test_environments_follow_their_own_targets_and_reset_separately(workcell):
    environment = make_environment(workcell, Reach(), num_envs=3)
    offsets = np.array([[0.5], [0.0], [-0.3]]) * np.ones(4)
    assert step_response(environment, offsets, steps=30)[-1] == pytest.approx(offsets, abs=2e-3)

    environment.reset(np.array([0]), np.eye(4)[None])
    assert np.abs(environment.joints[0] - workcell.home).max() <= 0.25
    assert environment.joints[1:] == pytest.approx(workcell.home + offsets[1:], abs=2e-3)


def test_the_goal_is_above_the_parts_centre(workcell):
    environment = make_environment(workcell)
    base_from_part = rigid(translation=np.array([0.4, 0.1, 0]) - workcell.part.centre)
    environment.reset(np.array([0]), base_from_part[None])

    # The forward kinematics of the built-in arm, worked by hand.
    pitches = np.cumsum(workcell.home[1:])
    link_lengths = [0.3, 0.28, 0.103]
    shoulder_height = 0.18
    tool = [np.sin(pitches) @ link_lengths, 0, shoulder_height + np.cos(pitches) @ link_lengths]
    goal = [0.4, 0.1, workcell.part.diameter / 2 + 0.02]
    assert environment.to_goal[0] + tool == pytest.approx(goal, abs=1e-5)


def test_an_action_delay_shifts_the_motion_and_nothing_moves_before_it(workcell):
    one_step_late = step_response(make_environment(workcell, action_delay=0.05), 0.1, steps=8)
    three_steps_late = step_response(make_environment(workcell, action_delay=0.15), 0.1, steps=8)
    assert np.abs(three_steps_late[:2]).max() < 1e-6
    assert np.abs(three_steps_late[3]).max() > 0.01
    assert three_steps_late[2:] == pytest.approx(one_step_late[:-2], abs=1e-6)


@pytest.mark.parametrize(
    "change",
    [{"link_mass": 2}, {"armature": 3}, {"kp": 0.3}, {"damping": 3}, {"strength": 0.2}, {"derating": 0.95}],
    ids=str,
)
def test_heavier_or_weaker_arms_are_slower(change, workcell):
    shoulder_only = np.array([0, 1.0, 0, 0])
    nominal = step_response(make_environment(workcell), shoulder_only, steps=1)
    changed = step_response(make_environment(workcell, **change), shoulder_only, steps=1)
    assert 0 < changed[0, 0, 1] < 0.99 * nominal[0, 0, 1]


def test_a_deadband_ignores_small_commands(workcell):
    environment = make_environment(workcell, deadband=0.02)
    assert np.abs(step_response(environment, 0.015, steps=10)).max() < 1e-6


def test_backlash_holds_the_link_back_and_does_not_show_in_the_reading(workcell, rng):
    environment = make_environment(workcell, backlash=0.02)
    offsets = step_response(environment, np.array([0.2, 0, 0, 0]), steps=30)
    assert offsets[-1, 0, 0] == pytest.approx(0.18, abs=1e-3)
    assert Sensors(environment, rng).joints()[0, 0] == pytest.approx(0.2, abs=1e-3)


def test_only_a_push_moves_an_arm_at_rest(workcell):
    undisturbed = step_response(make_environment(workcell, num_envs=4), 0, steps=40)
    pushed = step_response(make_environment(workcell, num_envs=4, push=1), 0, steps=40)
    assert np.abs(undisturbed).max() < 1e-6
    assert np.abs(pushed).max() > 0.01


@pytest.mark.parametrize("size", [0.8, 1.0, 1.2])
def test_a_part_rests_on_the_table_at_its_randomized_size(size, lift_workcell):
    environment = make_environment(lift_workcell, Lift(), num_envs=2, part_size=size, part_mass=3)
    step_response(environment, 0, steps=10)
    assert environment.part_centres[:, 2] == pytest.approx(0.015 * size, abs=2e-4)
    assert environment.part_clearance == pytest.approx(0, abs=2e-4)


def test_a_slippery_heavy_part_slides_out_of_the_jaws(lift_workcell):
    task = Lift()

    def success_rate(**parameters):
        environment = make_environment(lift_workcell, task, num_envs=6, **parameters)
        for _ in range(task.steps):
            actions = environment.expert_actions()
            environment.step(environment.joints + actions * task.action_scale(lift_workcell.arm))
        return environment.succeeded().mean()

    assert success_rate() == 1
    assert success_rate(contact_friction=0.02, part_mass=100) == 0


@pytest.mark.e2e  # With an empty cache, Warp first compiles its physics kernels, which takes minutes.
def test_warp_moves_the_arm_and_the_part_as_mujoco_does(lift_workcell):
    task = Lift(start_spread=0)
    parameters = {"link_mass": 1.5, "kp": 0.6, "action_delay": 0.03, "part_size": 1.2}
    on_mujoco = make_environment(lift_workcell, task, num_envs=2, backend="batch", **parameters)
    on_warp = make_environment(lift_workcell, task, num_envs=2, backend="warp", **parameters)
    offsets = np.array([[0.1], [-0.1]]) * lift_workcell.arm.units

    mujoco_response = step_response(on_mujoco, offsets, steps=4)
    warp_response = step_response(on_warp, offsets, steps=4)
    assert np.abs(mujoco_response).max() > 0.05
    assert warp_response == pytest.approx(mujoco_response, abs=2e-3)
    assert on_warp.part_centres == pytest.approx(on_mujoco.part_centres, abs=3e-4)

    # The environment that is reset repeats its first step, and the other one carries on.
    on_warp.reset(np.array([0]), on_warp.base_from_part[:1])
    (after_reset,) = step_response(on_warp, offsets, steps=1)
    assert after_reset[0] == pytest.approx(warp_response[0, 0], abs=1e-4)
    assert after_reset[1, 0] < warp_response[-1, 1, 0] + 0.01


def test_auto_keeps_the_physics_that_measures_faster_in_its_initial_state(workcell, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("perception.robot.sim.physics.time.perf_counter", lambda: clock.now)

    class SlowToReset(BatchPhysics):
        def reset(self, env_ids):
            clock.now += 1
            super().reset(env_ids)

    model = workcell.arm.model
    quick = BatchPhysics(model, 2, [])
    initial = quick.data["qpos"].copy()
    assert fastest({"slow": SlowToReset(model, 2, []), "quick": quick}) is quick
    assert np.array_equal(quick.data["qpos"], initial)


def test_joint_readings_are_delayed(workcell, rng):
    environment = make_environment(workcell, joint_delay=0.1)
    sensors = Sensors(environment, rng)
    true_positions = []
    readings = []
    for _ in range(6):
        environment.step(workcell.home[None] + 0.3)
        true_positions.append(environment.joints)
        readings.append(sensors.joints())
    assert np.array(readings[2:]) == pytest.approx(np.array(true_positions[:-2]), abs=1e-6)


def test_joint_readings_are_noisy_and_quantized(workcell, rng):
    environment = make_environment(workcell, num_envs=200, joint_noise=0.02, joint_resolution=0.005)
    readings = Sensors(environment, rng).joints()
    counts = readings / 0.005
    assert counts == pytest.approx(np.rint(counts))
    assert (readings - workcell.home).std() == pytest.approx(0.02, rel=0.1)


def test_frames_are_delayed_or_dropped_and_the_calibration_is_off(workcell, rng):
    environment = make_environment(workcell, num_envs=300, dropped_frames=0.3, camera_delay=0.2, hand_eye_shift=0.01)
    sensors = Sensors(environment, rng)
    delays = sensors.frame_delays(np.arange(300))
    assert set(delays) == {DROPPED, 4}
    assert (delays == DROPPED).mean() == pytest.approx(0.3, abs=0.07)
    translation_errors = (sensors.calibration - workcell.mount_from_camera)[:, :3, 3]
    assert np.linalg.norm(translation_errors, axis=1) == pytest.approx(0.01)


def test_an_imu_at_rest_measures_gravity_and_its_bias_drifts(workcell, rng):
    with_imu = replace(workcell, config=replace(workcell.config, imu=True))
    environment = make_environment(with_imu, num_envs=200, imu_drift=0.01)
    sensors = Sensors(environment, rng)
    before_first_step = sensors.imu(started=np.zeros(200, bool))
    assert np.linalg.norm(before_first_step.mean(axis=0)) == pytest.approx(9.81, abs=0.05)

    step_response(environment, 0, steps=2)
    seconds = 4
    readings = [sensors.imu(started=np.ones(200, bool)) for _ in range(seconds * 20)]
    assert readings[0] == pytest.approx(before_first_step, abs=0.15)
    gyroscope_drift = (readings[-1] - readings[0])[:, 3:]
    assert gyroscope_drift.std() == pytest.approx(0.01 * np.sqrt(seconds), rel=0.15)


def test_the_perception_noise_model_replays_errors_with_either_sign_and_misses(workcell, rng):
    environment = make_environment(workcell, num_envs=100)
    noise = PerceptionNoiseModel(errors=np.array([[0.01, 0, 0], [0, 0, 0]]), confidences=np.array([0.7, 0]))
    base_from_camera = np.tile(workcell.mount_from_camera, (100, 1, 1))
    observations = noise.observe(environment, np.arange(100), base_from_camera, rng)
    x_errors = (observations.base_from_part - environment.base_from_part)[:, 0, 3].round(9)
    assert set(zip(x_errors, observations.confidence, strict=True)) == {(0.01, 0.7), (-0.01, 0.7), (0, 0)}


def test_the_perception_noise_model_keeps_its_stored_keys():
    stored = {"errors": [[0.01, 0, 0]], "confidences": [0.7], "turns": [[0, 0.1, 0]], "situations": [2]}
    assert PerceptionNoiseModel.from_stored(stored).to_stored() == stored
    assert PerceptionNoiseModel.from_stored({}).to_stored() == {"errors": [[0, 0, 0]], "confidences": [1]}


def test_a_frame_reaches_the_policy_after_the_camera_delay(workcell, rng):
    episodes = make_episodes(workcell, Reach(), rng, camera_delay=0.15)
    confidences = []
    for _ in range(5):
        confidences.append(episodes.inputs["confidence"].item())
        episodes.step(workcell.home[None])
    assert confidences == [0, 0, 0, 1, 1]


def test_a_frame_from_an_earlier_episode_never_reaches_the_policy(workcell, rng):
    episodes = make_episodes(workcell, Reach(seconds=0.3, camera_hz=20), rng, camera_delay=0.4)
    for _ in range(30):
        episodes.step(workcell.home[None])
        assert episodes.inputs["confidence"] == 0
    assert len(episodes.outcomes) == 5


def test_adaptive_bounds_converge_to_where_success_ends(rng):
    randomizer = Randomizer(RandomizationConfig("adaptive"), active_parameters(grasps=False, imu=False))
    for _ in range(150):
        dynamics, bound_ids = randomizer.draw(500, 1, rng)
        succeeded = (dynamics["action_delay"][:, 0] < 0.11) & (dynamics["strength"][:, 0] > 0.45)
        randomizer.record(bound_ids, succeeded)
        randomizer.adapt()

    # A bound steps back and forth across the true limit, so each tolerance is about one of its steps.
    bounds = dict(zip(PARAMETERS, randomizer.bounds.tolist(), strict=True))
    assert bounds["action_delay"] == pytest.approx([0, 0.11], abs=0.018)
    assert bounds["strength"] == pytest.approx([0.45, 1.5], abs=0.14)
    assert bounds["part_mass"] == list(Ranges().part_mass)
