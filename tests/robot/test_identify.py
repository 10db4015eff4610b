"""System identification, on simulated logs with known servo settings and on the logs of a real servo."""

import json
from dataclasses import replace

import numpy as np
import pytest

from perception.formats.configs import read_yaml
from perception.formats.joint_logs import UNNAMED, JointLog, read_joint_logs, write_joint_log
from perception.formats.migrations import current_keys
from perception.formats.robots import read_robot
from perception.policy.config import make_policy_config
from perception.robot.model.servo_file import read_servos
from perception.robot.sysid.fitting import fit_servos
from perception.robot.sysid.local_minima import find_local_minima
from perception.robot.sysid.plant import Plant, Recording, bench_spec
from perception.robot.sysid.signals import unit_signals

ARM_XML = """
<mujoco>
  <default>
    <joint axis="0 1 0" range="-120 120"/>
    <position kp="5" forcerange="-1 1"/>
  </default>
  <worldbody>
    <body pos="0 0 0.4">
      <joint name="upper"/>
      <geom type="capsule" fromto="0 0 0 0.12 0 0" size="0.01" mass="0.2"/>
      <body pos="0.12 0 0">
        <joint name="lower"/>
        <geom type="capsule" fromto="0 0 0 0.12 0 0" size="0.01" mass="0.2"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="upper"/>
    <position joint="lower"/>
  </actuator>
</mujoco>
"""
JOINTS = ["upper", "lower"]
TRUE_SETTINGS = {
    "kp": [8.0, 6.0],
    "kd": [0.0, 0.0],
    "torque_limit": [1.3, 0.8],
    "damping": [0.25, 0.15],
    "armature": [0.008, 0.004],
    "friction": [0.03, 0.02],
    "load_friction": [0.1, 0.05],
    "stiction": [0.5, 0.8],
    "delay": [0.022, 0.013],
}
# How wide a confidence interval may be, as a fraction of the true value. The kinds of friction are hard to separate.
MAX_RELATIVE_WIDTHS = {
    "kp": 0.03,
    "torque_limit": 0.05,
    "damping": 0.05,
    "armature": 0.06,
    "friction": 0.5,
    "load_friction": 0.5,
    "stiction": 1.0,
    "delay": 0.07,
}
POSITION_NOISE = 0.001  # Radians.
LOG_ROWS = 350


def simulate_log(plant, settings, time, command, rng):
    """Returns the log of a plant with these servo settings, with noise on every position but the first."""
    log = JointLog("log", plant.joints, time, command, command, np.ones(command.shape, bool))
    recording = Recording(plant, [log])
    candidate = {key: np.array([values]) for key, values in settings.items()}
    candidate["free_damping"] = candidate["damping"]
    exact = recording.replay(candidate)[0, 0]
    position = np.column_stack([np.interp(time, recording.time, joint_positions) for joint_positions in exact.T])
    position[1:] += rng.normal(0, POSITION_NOISE, position[1:].shape)
    return replace(log, position=position)


@pytest.fixture
def robot(tmp_path):
    path = tmp_path / "arm.xml"
    path.write_text(ARM_XML)
    return path


@pytest.fixture
def logs(robot, sim2real, rng, tmp_path):
    """A folder in which the arm's response to each excitation signal has replaced that signal."""
    folder = tmp_path / "logs"
    sim2real("identify", "--signals", folder, "--robot", robot)
    plant = Plant(read_robot(robot)[1], JOINTS)
    for signal in read_joint_logs(folder, to_play=True):
        columns = [signal.joints.index(joint) for joint in JOINTS]
        log = simulate_log(plant, TRUE_SETTINGS, signal.time[:LOG_ROWS], signal.command[:LOG_ROWS, columns], rng)
        write_joint_log(folder / f"{signal.name}.csv", JOINTS, log.time, command=log.command, position=log.position)
    return folder


def test_mistakes_are_refused_before_any_fitting(robot, logs, mistake):
    assert "may be a recording" in mistake("identify", "--signals", logs)
    assert "--robot" in mistake("identify", logs)
    assert "Choose among chirp" in mistake("identify", logs, "--robot", robot, "--holdout", "sweep")


@pytest.mark.e2e
def test_an_arms_settings_are_recovered_and_reach_training(robot, logs, sim2real, tmp_path):
    out = tmp_path / "fit"
    out.mkdir()
    (out / "robot.xml").write_text("an earlier fit")
    sim2real("identify", logs, "--robot", robot, "--holdout", "chirp", "--out", out, "--json", tmp_path / "fit.json")

    result = json.loads((tmp_path / "fit.json").read_text())
    assert result["holdout_rmse"] < 2 * POSITION_NOISE
    assert result["ideal_servo_rmse"] > 0.05
    assert not result["residual"]
    assert (out / "robot.1.xml").read_text() == "an earlier fit"

    written, _ = read_servos(read_robot(out / "robot.xml")[1], JOINTS)
    for index, joint in enumerate(JOINTS):
        fitted_values = current_keys(result["joints"][joint], "servo")
        assert set(fitted_values) == set(TRUE_SETTINGS) - {"kd"}
        for key, fitted in fitted_values.items():
            truth = TRUE_SETTINGS[key][index]
            low, high = fitted["interval_95"]
            assert low <= truth <= high, (joint, key)
            assert high - low < MAX_RELATIVE_WIDTHS[key] * truth, (joint, key)
            assert written[key][index] == pytest.approx(fitted["value"], rel=1e-4)

    stored_config = read_yaml(out / "policy.yaml")
    config = make_policy_config(stored_config, "test")
    assert config.workcell.robot == out / "robot.xml"
    assert config.randomization.mode == "adaptive"
    assert np.mean(config.randomization.ranges.kp) == pytest.approx(1)

    # Files keep the keys that were released.
    assert "gain" in result["joints"]["upper"]
    assert "gain" in result["ranges"]
    assert stored_config["randomization"]["ranges"] == result["ranges"]
    assert "cell" in stored_config


def test_gentle_logs_do_not_reveal_the_torque_limit(rng):
    plant = Plant(bench_spec(0.3, 0.1).compile(), [UNNAMED])
    settings = {key: values[:1] for key, values in TRUE_SETTINGS.items()}
    time = np.arange(0, 1, 0.01)
    log = simulate_log(plant, settings, time, 0.3 * np.sin(time)[:, None], rng)
    fit = fit_servos(Recording(plant, [log]), rng)
    assert "torque_limit" in " ".join(fit.warnings)
    assert fit.settings["kd"] == 0


def test_the_intervals_span_every_local_minimum_that_fits():
    def residuals(points):
        """Has minima at (1, 1) and (-1, -1). The second is a little worse for joint 0, and far worse for joint 1."""
        x, y = np.moveaxis(points, -1, 0)
        return np.stack([50 * (x * x - 1), 50 * (y - x), np.array([0.5, 5]) * (x - 1)], axis=-1)

    starts = np.array([[[-1.3, 0.0], [-1.3, 0.0]], [[0.8, 0.0], [0.8, 0.0]]])
    minima = find_local_minima(residuals, starts, np.array([-9, 9]), frozen_index=0, frozen_steps=3, free_steps=9)
    best_points, _ = minima.best()
    assert best_points == pytest.approx(np.ones((2, 2)), abs=1e-3)
    low_x, high_x = minima.confidence_region(num_deviations=3)[..., 0]
    assert low_x == pytest.approx([-1.028, 0.97], abs=2e-3)
    assert high_x == pytest.approx([1.03, 1.03], abs=2e-3)


def test_signals_start_and_end_at_rest_and_differ_between_joints(rng):
    for signal in unit_signals(3, rng).values():
        assert signal[[0, -1]] == pytest.approx(0)
        assert 0.5 < np.abs(signal).max() <= 1
        cross_correlations = np.corrcoef(signal.T) - np.eye(3)
        assert np.abs(cross_correlations).max() < 0.99


@pytest.mark.e2e
@pytest.mark.real
def test_a_real_servo_is_fitted_far_better_than_an_ideal_one(shared, sim2real, tmp_path):
    logs = shared / "real/servo/xl330_kp800"
    load = ["--load-kg", 0.49, "--load-m", 0.1]
    sim2real("identify", logs, *load, "--holdout", "sin_sin", "--out", tmp_path, "--json", tmp_path / "fit.json")
    result = json.loads((tmp_path / "fit.json").read_text())
    assert result["holdout_rmse"] < result["ideal_servo_rmse"] / 4
