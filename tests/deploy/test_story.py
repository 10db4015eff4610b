"""From an uncalibrated simulated arm to a successful reach, and a lift, through the commands alone."""

import json
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from perception.deploy.simulated import SimulatedDriver
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.calibrations import Calibration, read_calibration, write_calibration
from perception.formats.joint_logs import read_joint_logs
from perception.geometry.poses import invert, transform

pytestmark = pytest.mark.e2e

POLICY = Path("policy.onnx")
CALIBRATION = Path("rig/calibration.json")
MOVING_ARM = [POLICY, "--driver", "sim", "--option", "seed=1", "--move"]
NUM_ATTEMPTS = 3


@pytest.fixture(autouse=True)
def working_folder(run, tmp_path, monkeypatch):
    """Each test works in a folder of its own, which holds encoder.onnx and camera.json."""
    shutil.copy(run / "encoder.onnx", tmp_path)
    shutil.copy(run / "stand_in/camera.json", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train_policy(run, sim2real):
    """Trains a policy on the demo's encoder, and exports it as policy.onnx."""

    def train(arm_flags, settings):
        inputs = ["--encoder", "encoder.onnx", "--dataset", run / "synthetic"]
        overrides = [f"--set={setting}" for setting in settings]
        sim2real("policy", *inputs, *arm_flags, *overrides, "--out", "trained")
        sim2real("export", "trained/policy.ckpt", "--out", POLICY)

    return train


def read_attempts(path):
    return json.loads(Path(path).read_text())["attempts"]


def check_that_calibration_makes_the_reach_succeed(sim2real, mistake):
    assert "does not move without it" in mistake("deploy", *MOVING_ARM)

    sim2real("rig", "handeye", *MOVING_ARM, "--camera", "camera.json", "--square-mm", 45, "--views", 16)
    workcell = StoredPolicy(POLICY).workcell
    calibration = read_calibration(CALIBRATION)
    assert np.abs(calibration.quality["first_view"] - workcell.home).max() < 1.5

    sim2real("deploy", *MOVING_ARM, "--attempts", NUM_ATTEMPTS, "--out", "calibrated", "--json", "calibrated.json")
    attempts = read_attempts("calibrated.json")
    assert len(read_joint_logs(Path("calibrated/logs"))) == NUM_ATTEMPTS

    # The control takes the camera to be where training had it.
    uncalibrated = replace(calibration, mount_from_camera=workcell.mount_from_camera)
    write_calibration(Path("uncalibrated/calibration.json"), uncalibrated)
    sim2real("deploy", *MOVING_ARM, "--rig", "uncalibrated", "--json", "uncalibrated.json")
    (control,) = read_attempts("uncalibrated.json")
    assert [attempt["succeeded"] for attempt in attempts] == [True] * NUM_ATTEMPTS
    assert control["succeeded"] is False
    assert control["miss_m"] > max(attempt["miss_m"] for attempt in attempts) + 0.02


def test_the_built_in_arm_reaches_once_it_is_calibrated(run, sim2real, mistake):
    shutil.copy(run / "policy.onnx", POLICY)
    check_that_calibration_makes_the_reach_succeed(sim2real, mistake)

    sim2real("deploy", *MOVING_ARM, "--camera-delay")
    assert read_calibration(CALIBRATION).camera_delay == pytest.approx(0.08, abs=0.02)
    assert "of the simulated arm" in mistake("deploy", Path.cwd(), "--driver", "lerobot", "--move")


def test_a_camera_on_the_wrist_is_calibrated(workcell, train_policy, sim2real):
    arm = workcell.arm
    link = arm.model.body(int(arm.model.site("tool").bodyid[0])).name
    base_from_link = arm.chain_to(link).pose(workcell.home[None])[0]
    link_from_base = invert(base_from_link)
    mount = {
        "link": link,
        "position": transform(link_from_base, base_from_link[:3, 3] + (0.08, 0, 0.12)).tolist(),
        "looks_at": transform(link_from_base, np.array([0.34, 0, 0])).tolist(),
        "up": link_from_base[:3, 0].tolist(),  # The base's x axis.
    }
    Path("workcell.yaml").write_text(json.dumps({"mount": mount, "region": [[0.32, 0.36], [-0.03, 0.03]]}))
    train_policy(["--workcell", "workcell.yaml"], ["iterations=1", "perception_noise_frames=2", "ppo.num_envs=8"])

    sim2real("rig", "handeye", Path.cwd(), "--driver", "sim", "--move", "--camera", "camera.json", "--views", 16)

    calibration = read_calibration(CALIBRATION)
    assert calibration.link == link
    truth = SimulatedDriver(POLICY)  # With the same seed, it has the same hidden errors.
    readings_at_home = workcell.home - truth.offsets
    calibrated_offsets = np.array([calibration.joint_offsets.get(name, 0) for name in arm.joint_names])
    base_from_mount = truth.workcell.base_from_mount((readings_at_home + calibrated_offsets)[None])[0]
    estimated_pose = base_from_mount @ calibration.mount_from_camera
    true_pose = truth.workcell.base_from_camera(workcell.home)
    # The first joint's offset cannot be measured. It turns the camera about the base's z axis, which keeps this row.
    assert estimated_pose[2] == pytest.approx(true_pose[2], abs=0.01)
    assert "tracked in" in sim2real("deploy", Path.cwd(), "--driver", "sim", "--seconds", 0.5)


@pytest.mark.real
def test_the_so101_reaches_once_it_is_calibrated(shared, train_policy, sim2real, mistake):
    quick = ["iterations=1", "perception_noise_frames=6", "distil={teacher: script, iterations: 60}", "ppo.num_envs=64"]
    train_policy(["--robot", shared / "robots/so101/so101_new_calib.xml"], quick)
    check_that_calibration_makes_the_reach_succeed(sim2real, mistake)


def test_a_lift_is_exported_evaluated_and_deployed_and_the_part_is_set_down(train_policy, sim2real, monkeypatch):
    quick = ["iterations=1", "perception_noise_frames=12", "distil.iterations=140", "ppo.num_envs=96", "videos=0"]
    train_policy(["--task", "lift"], [*quick, "randomization.mode=fixed", "task.seconds=5"])
    sim2real("evaluate", POLICY, "lift", "--episodes", 12, "--no-sweep", "--json", "scores.json")
    assert json.loads(Path("scores.json").read_text())["success_percent"] >= 50

    part_heights = defaultdict(list)  # By attempt, each of which starts the part somewhere else.
    wait = SimulatedDriver.wait

    def wait_and_record(driver, until):
        wait(driver, until)
        start_pose = driver._scene.placed[0].world_from_mesh
        part_heights[start_pose.tobytes()].append((driver.now(), driver._env.part_clearance[0]))

    monkeypatch.setattr(SimulatedDriver, "wait", wait_and_record)
    workcell = StoredPolicy(POLICY).workcell
    write_calibration(CALIBRATION, Calibration(workcell.camera, workcell.mount_from_camera))
    sim2real("deploy", *MOVING_ARM, "--option", "error=0", "--attempts", NUM_ATTEMPTS, "--json", "outcomes.json")

    successes = [attempt["succeeded"] for attempt in read_attempts("outcomes.json")]
    assert any(successes)
    by_attempt = list(part_heights.values())[-NUM_ATTEMPTS:]
    times, heights = np.transpose(by_attempt[successes.index(True)])
    assert heights.max() > 0.05
    assert heights[-1] == pytest.approx(0, abs=1e-3)
    landing = np.flatnonzero(heights > 0.005)[-1]
    assert np.gradient(heights, times)[landing] > -0.3  # In m/s. Dropped from 5 cm, it would land at 1.
