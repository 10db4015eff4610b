import json

import numpy as np
import pytest

from perception.formats.configs import read_yaml
from perception.formats.joint_logs import UNNAMED, JointLog, write_joint_log
from perception.formats.robots import read_robot
from perception.policy.config import make_policy_config
from perception.robot.model.servo_file import read_servos
from perception.robot.sysid.fitting import fit_servos
from perception.robot.sysid.local_minima import descend
from perception.robot.sysid.plant import Plant, Recording, bench_spec
from perception.robot.sysid.signals import shapes

ARM = """<mujoco><default><joint axis="0 1 0" range="-120 120"/><position kp="5" forcerange="-1 1"/></default>
<worldbody><body pos="0 0 0.4"><joint name="upper"/><geom type="capsule" fromto="0 0 0 0.12 0 0" size="0.01" mass="0.2"/>
<body pos="0.12 0 0"><joint name="lower"/><geom type="capsule" fromto="0 0 0 0.12 0 0" size="0.01" mass="0.2"/>
</body></body></worldbody><actuator><position joint="upper"/><position joint="lower"/></actuator></mujoco>"""
TRUE = {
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


def recorded(plant, settings, time, command, rng):
    log = JointLog("log", plant.joints, time, command, command, np.ones(command.shape, bool))
    recording, settings = Recording(plant, [log]), {key: np.array([it]) for key, it in settings.items()}
    positions = recording.replay(settings | {"free_damping": settings["damping"]})[0, 0]
    position = np.column_stack([np.interp(time, recording.time, it) for it in positions.T])
    position[1:] += rng.normal(0, 0.001, position[1:].shape)
    return JointLog("log", plant.joints, time, command, position, log.enabled)


def test_an_arms_known_parameters_come_back_and_reach_training(sim2real, mistake, tmp_path, rng):
    robot, logs, out = tmp_path / "arm.xml", tmp_path / "logs", tmp_path / "fit"
    robot.write_text(ARM)
    plant = Plant(read_robot(robot)[1], ["upper", "lower"])
    sim2real("identify", "--signals", logs, "--robot", robot)
    for path in logs.iterdir():
        rows = np.loadtxt(path, delimiter=",", skiprows=1)[:350]
        log = recorded(plant, TRUE, rows[:, 0], rows[:, 1:], rng)
        write_joint_log(path, log.joints, log.time, command=log.command, position=log.position)
    assert "may be a recording" in mistake("identify", "--signals", logs)
    assert "--robot" in mistake("identify", logs)
    assert "Choose among chirp" in mistake("identify", logs, "--robot", robot, "--holdout", "sweep")
    out.mkdir()
    (out / "robot.xml").write_text("an earlier fit")
    sim2real("identify", logs, "--robot", robot, "--holdout", "chirp", "--out", out, "--json", tmp_path / "j")
    found = json.loads((tmp_path / "j").read_text())
    assert found["holdout_rmse"] < 0.002 < 0.05 < found["ideal_servo_rmse"]
    assert not found["residual"]
    assert (out / "robot.1.xml").read_text() == "an earlier fit"
    written = read_servos(read_robot(out / "robot.xml")[1], plant.joints)[0]
    for at, joint in enumerate(plant.joints):
        for key, fitted in found["joints"][joint].items():
            low, high = fitted["interval_95"]
            spare = (high - low) / 8  # One noisy recording in twenty rightly misses a 95% interval.
            assert low - spare <= TRUE[key][at] <= high + spare < 4 * low, (joint, key)
            assert written[key][at] == pytest.approx(fitted["value"], rel=1e-4)
    config = make_policy_config(read_yaml(out / "policy.yaml"), "test")
    assert (config.workcell.robot, config.randomization.mode) == (out / "robot.xml", "adaptive")
    assert np.mean(config.randomization.ranges.gain) == pytest.approx(1)


def test_gentle_logs_do_not_show_the_torque_limit(rng):
    plant, time = Plant(bench_spec(0.3, 0.1).compile(), [UNNAMED]), np.arange(0, 3, 0.01)
    settings = {key: values[:1] for key, values in TRUE.items()}
    fit = fit_servos(Recording(plant, [recorded(plant, settings, time, 0.3 * np.sin(time)[:, None], rng)]), rng)
    assert "torque_limit" in " ".join(fit.warnings)
    assert fit.settings["kd"] == 0


def test_the_intervals_span_every_valley_that_fits():
    def errors(points):
        """Minima at (1, 1) and (-1, -1). The second is a little worse for one joint, and far worse for the other."""
        x, y = np.moveaxis(points, -1, 0)
        return np.stack([50 * (x * x - 1), 50 * (y - x), np.array([0.5, 5]) * (x - 1)], axis=-1)

    starts = np.array([[[-1.3, 0.0]] * 2, [[0.8, 0.0]] * 2])
    valleys = descend(errors, starts, np.array([-9, 9]), held=0, held_steps=3, free_steps=9)
    assert valleys.best()[0] == pytest.approx(np.ones((2, 2)), abs=1e-3)
    assert valleys.extent(3)[..., 0] == pytest.approx(np.array([[-1.028, 0.97], [1.03, 1.03]]), abs=2e-3)


def test_signals_start_and_end_at_rest(rng):
    for signal in shapes(3, rng)[1].values():
        assert signal[[0, -1]] == pytest.approx(0)
        assert 0.5 < np.abs(signal).max() <= 1
        assert np.abs(np.corrcoef(signal.T) - np.eye(3)).max() < 0.99


@pytest.mark.real
def test_a_real_servo_is_fitted_far_better_than_an_ideal_one(shared, sim2real, tmp_path):
    load = ["--load-kg", 0.49, "--load-m", 0.1, "--holdout", "sin_sin"]
    sim2real("identify", shared / "real/servo/xl330_kp800", *load, "--out", tmp_path, "--json", tmp_path / "j")
    found = json.loads((tmp_path / "j").read_text())
    assert found["holdout_rmse"] < found["ideal_servo_rmse"] / 4
