"""`deploy` of a scripted pixel policy on the simulated arm."""

import json
from dataclasses import replace

import numpy as np
import pytest

from perception.evaluate.paired_rollouts import compare_with_paired_rollouts
from perception.formats.calibrations import Calibration, read_calibration, write_calibration
from perception.formats.cameras import read_camera
from perception.formats.images import read_image
from perception.geometry.poses import rigid


@pytest.fixture(scope="module")
def policy(scripted_pixel_policy, two_camera_workcell):
    return scripted_pixel_policy(two_camera_workcell, [two_camera_workcell.home + 0.2])


@pytest.fixture
def rigs(two_camera_workcell, tmp_path):
    """The first is right, and the second has its camera 3 cm higher than training had it."""
    folders = [tmp_path / "rig", tmp_path / "rig_1"]
    for folder, camera, height in zip(folders, two_camera_workcell.cameras, (0, 0.03), strict=True):
        pose = rigid(translation=np.array([0, 0, height])) @ camera.mount_from_camera
        calibration = Calibration(camera.camera, pose, tool=two_camera_workcell.arm.chain)
        write_calibration(folder / "calibration.json", calibration)
    return folders


def test_an_attempt_with_two_cameras_is_recorded_and_compared(policy, rigs, two_camera_workcell, sim2real, tmp_path):
    out = tmp_path / "out"
    arm = ["--driver", "sim", "--option", "error=0", "--rig", rigs[0], "--more-rigs", rigs[1]]
    printed = sim2real("deploy", policy, *arm, "--move", "--out", out)

    record = json.loads((out / "outcomes.json").read_text())
    (warning,) = record["warnings"]
    assert warning.startswith("Camera 1 is 3.0 cm")
    assert warning in printed
    (attempt,) = record["attempts"]
    assert attempt["judged_by"] == "simulation"
    assert attempt["first_part_centre"] == pytest.approx([0.3, 0, 0.04])
    assert attempt["joint_path"][-1] == pytest.approx(two_camera_workcell.home + 0.2, abs=0.03)
    first, second = [read_image(out / f"{folder}/001_00000.jpg").astype(int) for folder in ("photos", "photos_1")]
    assert np.abs(first - second).mean() > 5
    assert (out / "overlays/001_1.jpg").is_file()

    comparison = compare_with_paired_rollouts(policy, [out / "outcomes.json"], 0, tmp_path / "paths.png")
    assert comparison["twins"] == 1
    assert comparison["ndtw"] > 0.3


def test_a_camera_far_from_its_pose_allows_only_a_dry_run(policy, rigs, sim2real, mistake, tmp_path):
    path = rigs[0] / "calibration.json"
    calibration = read_calibration(path)
    pose = rigid(translation=np.array([0, 0, 0.08])) @ calibration.mount_from_camera
    write_calibration(path, replace(calibration, mount_from_camera=pose))
    command = ["deploy", policy, "--driver", "sim", "--rig", rigs[0], "--seconds", 0.1, "--out", tmp_path / "out"]

    message = mistake(*command, "--move")
    assert "does not move an arm" in message
    assert "Camera 0 is 8.0 cm" in message
    assert not (tmp_path / "out").exists()
    assert "Warning: Camera 0 is 8.0 cm" in sim2real(*command)


def test_flags_that_do_not_suit_the_policy_are_refused(policy, run, rigs, mistake, tmp_path):
    arm = ["--driver", "sim", "--rig", rigs[0], "--out", tmp_path / "out"]
    assert "Leave --encoder out" in mistake("deploy", policy, *arm, "--encoder", run / "encoder.onnx")
    assert "--more-rigs has 2 value(s)" in mistake("deploy", policy, *arm, "--more-rigs", *rigs)
    assert "0 camera(s) after the first" in mistake("deploy", run, *arm, "--more-sources", "video.mp4")


def test_a_dry_run_without_a_rig_assumes_the_lenses_of_training(
    scripted_pixel_policy, two_camera_workcell, sim2real, tmp_path
):
    camera = replace(two_camera_workcell.camera, distortion=(-0.2, 0.05, 0.0, 0.0, 0.0))
    policy = scripted_pixel_policy(replace(two_camera_workcell, camera=camera), [two_camera_workcell.home])
    out = tmp_path / "out"
    sim2real("deploy", policy, "--driver", "sim", "--rig", tmp_path / "no_rig", "--seconds", "0.1", "--out", out)
    for folder in ("photos", "photos_1"):
        assert read_camera(out / folder / "camera.json").distortion == camera.distortion
