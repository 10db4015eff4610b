"""From an uncalibrated arm to a reach, through the commands alone."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from perception.deploy.simulated import SimulatedDriver
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.calibrations import read_calibration, write_calibration
from perception.formats.joint_logs import read_joint_logs
from perception.geometry.poses import invert, transform


def calibrate_and_deploy(policy, sim2real, mistake):
    arm = policy, "--driver", "sim", "--option", "seed=1", "--move"
    assert "does not move without it" in mistake("deploy", *arm)
    sim2real("rig", "handeye", *arm, "--camera", "camera.json", "--square-mm", 45, "--views", 16)
    sim2real("deploy", *arm, "--attempts", 3, "--out", "calibrated", "--json", "calibrated.json")
    workcell, found = StoredPolicy(policy).workcell, read_calibration(policy.parent / "rig/calibration.json")
    assert np.abs(found.quality["first_view"] - workcell.home).max() < 1.5
    write_calibration(
        policy.parent / "planned/calibration.json", replace(found, mount_from_camera=workcell.mount_from_camera)
    )
    sim2real("deploy", *arm, "--rig", policy.parent / "planned", "--json", "planned.json")
    calibrated, guessed = (json.loads((policy.parent / f"{it}.json").read_text()) for it in ("calibrated", "planned"))
    assert any(it["succeeded"] for it in calibrated["attempts"])  # The encoder is a weak one, and sometimes misses.
    assert guessed["attempts"][0]["miss_m"] > min(it["miss_m"] for it in calibrated["attempts"]) + 0.01
    assert len(read_joint_logs(policy.parent / "calibrated/logs")) == 3
    return arm


@pytest.fixture
def desk(run, tmp_path, monkeypatch):
    for name in ("encoder.onnx", "stand_in/camera.json"):
        shutil.copy(run / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_built_in_arm(run, desk, sim2real, mistake):
    arm = calibrate_and_deploy(shutil.copy(run / "policy.onnx", desk / "policy.onnx"), sim2real, mistake)
    sim2real("deploy", *arm, "--camera-delay")
    assert read_calibration(desk / "rig/calibration.json").camera_delay == pytest.approx(0.08, abs=0.02)
    assert "of the simulated arm" in mistake("deploy", desk, "--driver", "lerobot", "--move")


def test_a_camera_on_the_wrist_is_calibrated(run, desk, workcell, sim2real):
    link = workcell.arm.model.body(int(workcell.arm.model.site("tool").bodyid[0])).name
    hand = workcell.arm.chain_to(link).pose(workcell.home[None])[0]
    eye, target = transform(invert(hand), np.array([hand[:3, 3] + (0.08, 0, 0.12), [0.34, 0, 0]])).tolist()
    mount = {"link": link, "position": eye, "looks_at": target, "up": hand[0, :3].tolist()}
    (desk / "cell.yaml").write_text(json.dumps({"mount": mount, "region": [[0.32, 0.36], [-0.03, 0.03]]}))
    inputs = "--encoder", "encoder.onnx", "--dataset", run / "synthetic", "--cell", "cell.yaml", "--out", "trained"
    sim2real("policy", *inputs, "--set=iterations=1", "--set=perception_noise_frames=2", "--set=ppo.arms=8")
    sim2real("export", "trained/policy.ckpt", "--out", "policy.onnx")
    sim2real("rig", "handeye", desk, "--driver", "sim", "--move", "--camera", "camera.json", "--views", 16)
    found, hidden = read_calibration(desk / "rig/calibration.json"), SimulatedDriver(desk / "policy.onnx")
    readings = workcell.home - hidden.offsets
    joints = readings + np.array([found.joint_offsets.get(name, 0) for name in workcell.arm.joint_names])
    believed = hidden.workcell.base_from_mount(joints[None])[0] @ found.mount_from_camera
    assert (found.link, believed[2]) == (
        link,
        pytest.approx(hidden.workcell.base_from_camera(workcell.home)[2], abs=0.01),
    )
    assert "tracked in" in sim2real("deploy", desk, "--driver", "sim", "--seconds", 0.5)


@pytest.mark.real
def test_the_so101(run, shared, desk, sim2real, mistake):
    robot = shared / "robots/so101/so101_new_calib.xml"
    quick = ["iterations=1", "perception_noise_frames=6", "distil={teacher: script, iterations: 60}", "ppo.arms=64"]
    inputs = "--encoder", "encoder.onnx", "--dataset", run / "synthetic", "--robot", robot, "--out", "trained"
    sim2real("policy", *inputs, *(f"--set={it}" for it in quick))
    sim2real("export", "trained/policy.ckpt", "--out", "policy.onnx")
    calibrate_and_deploy(desk / "policy.onnx", sim2real, mistake)
