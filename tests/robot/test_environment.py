from dataclasses import replace

import numpy as np
import pytest

from perception.geometry.poses import rigid
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import Episodes
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.sensors import Sensors
from perception.robot.sim.dynamics import (
    NOMINAL,
    PARAMETERS,
    RandomizationConfig,
    Ranges,
    active_parameters,
    as_bounds,
    draw,
)
from perception.robot.sim.randomizer import Randomizer
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach

STILL = Reach(start_spread=0)


def world_with(workcell, task, count=1, backend="batch", **values):
    """Nominal, but for `values`."""
    rng, ranges = np.random.default_rng(0), replace(NOMINAL, **{key: (it, it) for key, it in values.items()})
    world, poses = (
        Environment(workcell, task, count, rng, backend),
        np.array([workcell.place_part(rng) for _ in range(count)]),
    )
    world.reset(np.arange(count), poses, draw(np.tile(as_bounds(ranges), (count, 1, 1)), len(workcell.home), rng))
    return world


def path(world, offset, steps):
    """(steps, N, J) from home, under a constant command."""
    home = np.tile(world.workcell.home, (world.count, 1))
    return np.array([world.step(home + offset) or world.joints - home for _ in range(steps)])


def test_arms_follow_their_own_targets_and_reset_alone(workcell):
    world, offsets = world_with(workcell, Reach(), 3), np.array([[0.5], [0.0], [-0.3]]) * np.ones(4)
    assert path(world, offsets, 30)[-1] == pytest.approx(offsets, abs=2e-3)
    world.reset(np.array([0]), np.eye(4)[None])
    assert np.abs(world.joints[0] - workcell.home).max() <= 0.25
    assert world.joints[1:] == pytest.approx(workcell.home + offsets[1:], abs=2e-3)


def test_the_goal_is_above_the_parts_centre(workcell):
    world = world_with(workcell, STILL)
    world.reset(np.array([0]), rigid(translation=np.array([0.4, 0.1, 0]) - workcell.part.centre)[None])
    pitches, lengths = np.cumsum(workcell.home[1:]), [0.3, 0.28, 0.103]
    tool = [np.sin(pitches) @ lengths, 0, 0.18 + np.cos(pitches) @ lengths]
    assert world.to_goal[0] + tool == pytest.approx([0.4, 0.1, workcell.part.diameter / 2 + 0.02], abs=1e-5)


def test_a_delay_shifts_the_motion_and_nothing_moves_before_it(workcell):
    prompt, late = (path(world_with(workcell, STILL, action_delay=delay), 0.1, 8) for delay in (0.05, 0.15))
    assert np.abs(late[:2]).max() < 1e-6 < 0.01 < np.abs(late[3]).max()
    assert late[2:] == pytest.approx(prompt[:-2], abs=1e-6)


@pytest.mark.parametrize(
    "change",
    [{"link_mass": 2}, {"armature": 3}, {"kp": 0.3}, {"damping": 3}, {"strength": 0.2}, {"derating": 0.95}],
    ids=str,
)
def test_heavier_or_weaker_arms_are_slower(change, workcell):
    usual, changed = (path(world_with(workcell, STILL, **it), np.array([0, 1.0, 0, 0]), 1) for it in ({}, change))
    assert 0 < changed[0, 0, 1] < 0.99 * usual[0, 0, 1]


def test_a_deadband_ignores_small_commands_and_backlash_hides_from_the_encoder(workcell, rng):
    assert np.abs(path(world_with(workcell, STILL, deadband=0.02), 0.015, 10)).max() < 1e-6
    world = world_with(workcell, STILL, backlash=0.02)
    assert path(world, np.array([0.2, 0, 0, 0]), 30)[-1, 0, 0] == pytest.approx(0.18, abs=1e-3)
    assert Sensors(world, rng).joints()[0, 0] == pytest.approx(0.2, abs=1e-3)


def test_only_a_push_moves_an_arm_at_rest(workcell):
    calm, pushed = (np.abs(path(world_with(workcell, STILL, 4, push=it), 0, 40)).max() for it in (0, 1))
    assert calm < 1e-6 < 0.01 < pushed


@pytest.mark.parametrize("size", [0.8, 1.0, 1.2])
def test_a_part_rests_on_the_table_at_its_own_size(size, lift_workcell):
    world = world_with(lift_workcell, Lift(), 2, part_size=size, part_mass=3)
    path(world, 0, 10)
    assert world.centres[:, 2] == pytest.approx(0.015 * size, abs=2e-4)
    assert world.clearance == pytest.approx(0, abs=2e-4)


def test_a_slippery_heavy_part_slides_out_of_the_jaws(lift_workcell):
    def lifted(**values):
        world = world_with(lift_workcell, Lift(), 6, **values)
        for _ in range(world.task.steps):
            world.step(world.joints + world.task.expert_actions(world) * world.task.longest_steps(lift_workcell.arm))
        return world.task.succeeded(world).mean()

    assert (lifted(), lifted(contact_friction=0.02, part_mass=100)) == (1, 0)


def test_warp_moves_the_arm_and_the_part_as_mujoco_does(lift_workcell):
    values = {"link_mass": 1.5, "kp": 0.6, "action_delay": 0.03, "part_size": 1.2}
    worlds = [world_with(lift_workcell, Lift(start_spread=0), 2, backend, **values) for backend in ("batch", "warp")]
    ours, theirs = (path(world, np.array([[0.1], [-0.1]]) * lift_workcell.arm.units, 4) for world in worlds)
    assert np.abs(ours).max() > 0.05
    assert theirs == pytest.approx(ours, abs=2e-3)
    assert worlds[1].centres == pytest.approx(worlds[0].centres, abs=3e-4)
    worlds[1].reset(np.array([0]), worlds[1].base_from_part[:1])
    after = path(worlds[1], np.array([[0.1], [-0.1]]) * lift_workcell.arm.units, 1)
    assert after[0, 0] == pytest.approx(theirs[0, 0], abs=1e-4)
    assert after[0, 1, 0] < theirs[-1, 1, 0] + 0.01


def test_joint_readings_are_late_noisy_and_counted(workcell, rng):
    world = world_with(workcell, STILL, joint_delay=0.1)
    sensors, true, read = Sensors(world, rng), [], []
    for _ in range(6):
        true.append(path(world, 0.3, 1)[0] + workcell.home)
        read.append(sensors.joints())
    assert np.array(read[2:]) == pytest.approx(np.array(true[:-2]), abs=1e-6)
    readings = Sensors(world_with(workcell, STILL, 200, joint_noise=0.02, joint_resolution=0.005), rng).joints()
    assert readings / 0.005 == pytest.approx(np.rint(readings / 0.005))
    assert (readings - workcell.home).std() == pytest.approx(0.02, rel=0.1)


def test_frames_are_late_or_lost_and_the_calibration_is_off(workcell, rng):
    sensors = Sensors(world_with(workcell, STILL, 300, dropped_frames=0.3, camera_delay=0.2, hand_eye_shift=0.01), rng)
    delays = sensors.frame_delays(np.arange(300))
    assert set(delays) == {-1, 4}
    assert (delays < 0).mean() == pytest.approx(0.3, abs=0.07)
    assert np.linalg.norm((sensors.calibration - workcell.mount_from_camera)[:, :3, 3], axis=1) == pytest.approx(0.01)


def test_an_imu_at_rest_feels_gravity_and_its_bias_wanders(workcell, rng):
    world = world_with(replace(workcell, config=replace(workcell.config, imu=True)), STILL, 200, imu_drift=0.01)
    sensors, started = Sensors(world, rng), np.ones(200, bool)
    before = sensors.imu(~started)
    path(world, 0, 2)
    readings = np.array([sensors.imu(started) for _ in range(80)])
    assert np.linalg.norm(before.mean(axis=0)) == pytest.approx(9.81, abs=0.05)
    assert readings[0] == pytest.approx(before, abs=0.15)
    assert (readings[-1] - readings[0])[:, 3:].std() == pytest.approx(0.01 * np.sqrt(4), rel=0.15)


def test_sight_noise_replays_measured_errors_and_misses(workcell, rng):
    world, noise = (
        world_with(workcell, STILL, 100),
        PerceptionNoiseModel(np.array([[0.01, 0, 0], [0, 0, 0]]), np.array([0.7, 0])),
    )
    seen = noise.observe(world, np.arange(100), np.tile(workcell.mount_from_camera, (100, 1, 1)), rng)
    errors = (seen.base_from_part - world.base_from_part)[:, 0, 3].round(9)
    assert set(zip(errors, seen.confidence, strict=True)) == {(0.01, 0.7), (-0.01, 0.7), (0, 0)}


def test_a_frame_from_a_past_episode_is_never_believed(workcell, rng):
    ranges, task = replace(NOMINAL, camera_delay=(0.4, 0.4)), Reach(seconds=0.3, camera_hz=20)
    episodes = Episodes(
        world_with(workcell, task), PerceptionNoiseModel(), Randomizer(RandomizationConfig("fixed", ranges), []), rng
    )
    for _ in range(30):
        episodes.step(workcell.home[None])
        assert episodes.inputs["confidence"] == 0
    assert len(episodes.outcomes) == 5


def test_adaptive_bounds_settle_where_success_ends(rng):
    randomizer = Randomizer(RandomizationConfig("adaptive"), active_parameters(touches=False, imu=False))
    for _ in range(150):
        dynamics, tests = randomizer.draw(500, 1, rng)
        randomizer.record(tests, (dynamics["action_delay"][:, 0] < 0.03) & (dynamics["strength"][:, 0] > 0.45))
        randomizer.adapt()
    bounds = dict(zip(PARAMETERS, randomizer.bounds.tolist(), strict=True))
    assert bounds["action_delay"] == pytest.approx([0, 0.03], abs=0.018)
    assert bounds["strength"] == pytest.approx([0.45, 1.5], abs=0.14)
    assert bounds["part_mass"] == list(Ranges().part_mass)
