"""System identification on episodes of ordinary use."""

import json
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import yaml

from perception.formats.joint_logs import JointLog
from perception.formats.lerobot.writer import LeRobotWriter, RecordedEpisode, lerobot_units
from perception.robot.sysid.contacts import blocked_rows, find_stops, free_stretches
from perception.robot.sysid.fitting import ServoFit, fit_offsets
from perception.robot.sysid.plant import Plant, Recording

HZ = 25
PENDULUM = """
<mujoco><compiler angle="radian"/><worldbody><body>
  <joint name="elbow" axis="0 1 0" range="-2 2" damping="0.5" armature="0.01" frictionloss="0.02"/>
  <geom size="0.02" pos="0.2 0 0" mass="0.4"/>
</body></worldbody><actuator><position joint="elbow" kp="8" forcerange="-3 3"/></actuator></mujoco>
"""
STOP = -1.0


def pendulum_log(rng, offset=0.0, seconds=8):
    """Swings, and then waits against a stop with its command beyond it."""
    time = np.arange(seconds * HZ) / HZ
    # It gets there gradually. A step would meet the torque limit, which the swings do not show.
    swinging = np.clip(seconds - 1.2 - time, 0, 1)
    command = (swinging * (0.2 + 1.1 * np.sin(time * rng.uniform(1.5, 3))) + (1 - swinging) * (STOP - 0.1))[:, None]
    log = JointLog("swing", ["elbow"], time, command, command, np.ones(command.shape, bool))
    plant = Plant(mujoco.MjModel.from_xml_string(PENDULUM), ["elbow"])
    plant.limit_by(np.array([[STOP], [np.inf]]))
    plant.offsets = np.array([offset])
    recording = Recording(plant, [log])
    positions = recording.replay({key: values[None] for key, values in true_settings(plant).items()})[0, 0]
    return replace(log, position=np.interp(time, recording.time, positions[:, 0])[:, None])


def true_settings(plant):
    return plant.stated_settings | {"delay": np.array([0.04]), "free_damping": np.array([0.5])}


def test_stops_and_blocked_stretches_are_left_out(rng):
    logs = [pendulum_log(rng) for _ in range(3)]
    resting = slice(2 * HZ, 3 * HZ)
    logs[0].command[resting] = 0.5
    logs[0].position[resting] = 0.1
    stops = find_stops(logs)
    assert stops.tolist() == [[pytest.approx(STOP, abs=0.005)], [np.inf]]
    is_blocked = blocked_rows(logs, stops)[0]
    assert is_blocked[3 * HZ - 1] and is_blocked[-1] and not is_blocked[HZ]
    stretches = free_stretches(logs, stops, seconds=2.5, count=10)
    assert len(stretches) == 5
    assert all(stretch.command.min() > STOP and (stretch.position != 0.1).all() for stretch in stretches)


@pytest.mark.parametrize("offset", [0.0, 0.1])
def test_gravity_shows_a_joints_offset(offset, rng):
    plant = Plant(mujoco.MjModel.from_xml_string(PENDULUM), ["elbow"])
    log = pendulum_log(rng, offset)
    log = replace(log, position=log.position + rng.normal(0, 5e-4, log.position.shape))
    fit = ServoFit(true_settings(plant), {"kp": np.array([[7.0, 9.0]])}, [])
    _, offsets = fit_offsets(Recording(plant, [log], (0.1, 0.7)), fit)
    assert offsets.applied[0] == pytest.approx(offset, abs=0.01)


@pytest.mark.e2e
def test_identify_fits_a_dataset_and_its_last_episodes_decide_nothing(sim2real, mistake, rng, tmp_path, monkeypatch):
    monkeypatch.setattr("perception.robot.sysid.episodes._STRETCHES", 3)
    (tmp_path / "arm.xml").write_text(PENDULUM)
    logs = [pendulum_log(rng, seconds=5) for _ in range(5)]
    results = []
    for name, error in (("true", 0.0), ("spoilt", 0.2)):
        writer = LeRobotWriter(tmp_path / name, lerobot_units(["elbow"], np.array([[-2, 2]]), [False]), HZ, "swing", {})
        for log in logs:
            writer.add(RecordedEpisode(log.position - error * (log is logs[-1]), log.command, [], None))
        command = ["identify", tmp_path / name, "--out", tmp_path / f"{name}_fit", "--json", tmp_path / "fit.json"]
        sim2real(*command, "--robot", tmp_path / "arm.xml")
        results.append(json.loads((tmp_path / "fit.json").read_text()))
    true, spoilt = results
    assert true["holdout_rmse"] < 0.05 * true["ideal_servo_rmse"]
    assert true["joints"]["elbow"]["gain"]["value"] == pytest.approx(8, rel=0.15)
    assert spoilt["holdout_rmse"] > 0.15
    assert (spoilt["joints"], spoilt["stops"]) == (true["joints"], true["stops"])
    assert "Give its arm's file with --robot" in mistake(*command)

    settings = yaml.safe_load(sim2real("run", "-c", tmp_path / "true_fit/run.yaml", "--print-config"))
    assert settings["policy"]["workcell"]["robot"] == str(tmp_path / "true_fit/robot.xml")
