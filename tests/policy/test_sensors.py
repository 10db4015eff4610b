"""Servo loads, the range scanner, and the dropout of sensors. test_pixel_policy.py has cameras and depth."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from perception.errors import UserError
from perception.evaluate.stored_policy import StoredPolicy
from perception.geometry.poses import rigid
from perception.policy.actor import Interface
from perception.policy.sensor_dropout import SensorDropout
from perception.robot.config import ScannerConfig, SensorConfig
from perception.robot.envs.environment import Environment
from perception.robot.envs.scanner import Scanner
from perception.robot.envs.sensors import Sensors
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach

DOWNWARDS = ScannerConfig(position=(2.0, 0, 0.2), looks_at=(2.0, 0, 0), up=(1, 0, 0), beams=3, span_deg=90)


def with_sensors(workcell, **sensors):
    return replace(workcell, config=replace(workcell.config, sensors=SensorConfig(**sensors)))


def test_the_scanner_measures_the_table_and_the_part_at_its_size(lift_workcell, rng):
    environment = Environment(lift_workcell, Lift(), 2, rng)
    environment.base_from_part[:] = rigid(translation=np.array([2.0, 0, 0.015]))
    environment.part_scales[:] = [1, 1.2]
    to_table = 0.2 / np.cos(np.radians(30))
    expected = np.array([[to_table, 0.17, to_table], [to_table, 0.167, to_table]])
    assert Scanner(lift_workcell, DOWNWARDS).ranges(environment) == pytest.approx(expected, abs=1e-5)
    short = Scanner(lift_workcell, replace(DOWNWARDS, max_range=0.21)).ranges(environment)
    assert np.isinf(short).tolist() == [[True, False, True]] * 2


def test_beams_run_from_left_to_right_and_meet_the_arm(lift_workcell, rng):
    environment = Environment(lift_workcell, Lift(), 1, rng)
    environment.base_from_part[:] = rigid(translation=np.array([2.0, 0.107, 0.015]))  # With x up, y is on the left.
    left, _, right = Scanner(lift_workcell, DOWNWARDS).ranges(environment)[0]
    assert left < right - 0.02

    x, y, z = environment.base_from_tool[0, :3, 3].tolist()
    above_tool = replace(DOWNWARDS, position=(x, y, 1.0), looks_at=(x, y, 0), beams=1)
    assert Scanner(lift_workcell, above_tool).ranges(environment)[0, 0] < 1 - z


def test_loads_follow_the_torques_with_an_error_for_each_episode(workcell, rng):
    environment = Environment(with_sensors(workcell, loads=True, load_noise=0.0), Reach(), 200, rng)
    sensors = Sensors(environment, rng)
    environment.step(environment.joints + 0.2)
    gains = sensors.readings(np.ones(200, bool))["loads"][:, 1] / environment.servos.relative_torques()[:, 1]
    assert (gains.min(), gains.max()) == pytest.approx((0.75, 1.25), abs=0.02)


def test_a_failed_sensor_leaves_the_observation_finite_and_flagged(workcell):
    interface = Interface(with_sensors(workcell, loads=True, scanner=DOWNWARDS), Reach(), "none")

    def sensor_terms(loads, ranges):
        inputs = {"loads": torch.tensor([loads]), "ranges": torch.tensor([ranges])}
        inputs |= {"base_from_part": torch.eye(4)[None], "confidence": torch.ones(1), "age": torch.zeros(1)}
        return interface.observe(inputs | {"joint_positions": torch.zeros(1, 4)}, torch.zeros(1, 0))[0, -9:].tolist()

    assert sensor_terms([-0.5, 0.25, 0, 3], [0.25, np.inf, 0]) == [0.5, 0.25, 0, 1, 1, 0.75, 0, 0, 1]
    assert sensor_terms([np.nan, 0.25, 0, 0], [0.25, np.nan, 0]) == [0] * 9


def test_dropout_spares_one_camera_and_lasts_for_the_episode(workcell, rng):
    class Episodes:
        environment = Environment(workcell, Reach(), 400, rng)
        steps = np.zeros(400, int)

    dropout = SensorDropout(Episodes, 0.5, 2, rng)
    inputs = {"presence": torch.ones(400, 2, 2), "features": torch.ones(400, 2, 5), "loads": torch.ones(400, 4)}
    at_start = dropout(inputs)
    Episodes.steps += Reach().steps
    at_end = dropout(inputs)
    assert at_start["loads"].isnan().float().mean() == pytest.approx(0.25, abs=0.06)
    assert at_end["loads"].isnan().float().mean() == pytest.approx(0.5, abs=0.07)
    assert (at_end["presence"] <= at_start["presence"]).all()
    assert set(at_end["presence"][..., 0].sum(dim=1).tolist()) == {1, 2}


@pytest.mark.e2e
def test_a_pose_policy_with_sensors_trains_and_runs_on_an_arm(run, true_rig, sim2real, tmp_path):
    sensors = "{loads: true, scanner: {position: [0.5, 0.4, 0.03], beams: 5}}"
    small = ["iterations=2", "perception_noise_frames=2", "ppo.num_envs=8", "task.seconds=0.5", "videos=0"]
    flags = [f"--set={value}" for value in [*small, f"workcell.sensors={sensors}"]]
    sim2real("policy", "--encoder", run / "encoder.onnx", "--dataset", run / "synthetic", "--out", tmp_path, *flags)
    sim2real("export", tmp_path / "policy.ckpt")
    path = tmp_path / "policy.onnx"
    sim2real("evaluate", path, "reach", "--episodes=2", "--no-sweep", "--runtime")
    sim2real("deploy", path, "--driver=sim", "--rig", true_rig, "--move", "--seconds=0.5", "--out", tmp_path / "arm")

    controller = StoredPolicy(path).controller(None)
    joints = dict.fromkeys(controller.joint_names, 0.1)
    assert controller.act(joints, loads=joints, ranges=[np.nan] * 5) == pytest.approx(joints)
    with pytest.raises(UserError, match="its 5 ranges"):
        controller.act(joints, loads=joints, ranges=[0.2] * 4)
    with pytest.raises(UserError, match="one for each joint"):
        controller.act(joints, ranges=[0.2] * 5)
