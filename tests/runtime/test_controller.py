"""The held pose, and the controller on the demo's two ONNX files."""

import cv2
import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.poses import rigid, transform
from perception.runtime import CameraFrame, Controller
from perception.runtime.control.held_pose import HeldPose
from perception.runtime.control.onnx_policy import open_policy

JOINTS = {"wrist": 1.0, "pan": 0.25, "elbow": 1.5, "shoulder": -0.5}  # Not in the policy's order.


@pytest.fixture
def controller(run, workcell):
    return Controller(run / "encoder.onnx", run / "policy.onnx", workcell.camera, workcell.mount_from_camera)


def test_a_confident_pose_is_held_over_a_poor_one_until_it_is_old():
    held = HeldPose(1)
    env_ids = np.array([0])
    confident_pose = rigid(translation=np.array([1.0, 0, 0]))[None]
    poor_pose = rigid(translation=np.array([2.0, 0, 0]))[None]

    held.update(env_ids, confident_pose, np.array([0.8]))
    held.wait(0.5)
    held.update(env_ids, poor_pose, np.array([0.4]))
    assert (held.base_from_part == confident_pose).all()
    assert held.age[0] == 0.5

    held.wait(3)
    held.update(env_ids, poor_pose, np.array([0.4]))
    assert (held.base_from_part == poor_pose).all()
    assert held.age[0] == 0

    held.wait(5.1)
    assert held.confidence[0] == 0


def test_joints_are_bound_by_name_and_held_still_until_the_part_is_seen(controller):
    assert controller.act(JOINTS) == JOINTS
    with pytest.raises(UserError, match="no reading for shoulder"):
        controller.act({"wrist": 1.0, "pan": 0.25, "elbow": 1.5})


def test_a_larger_bgr_frame_gives_the_same_position(controller, workcell, clear_frames):
    rgb, _, _ = clear_frames
    larger_bgr = cv2.resize(rgb[..., ::-1], (960, 720), interpolation=cv2.INTER_CUBIC)
    from_original = controller.see(rgb)
    from_larger = controller.see(CameraFrame(larger_bgr, "bgr"))

    expected_centre = transform(from_original.camera_from_part, workcell.part.centre)
    assert transform(from_larger.camera_from_part, workcell.part.centre) == pytest.approx(expected_centre, abs=0.015)
    assert from_larger.camera == workcell.camera.scaled(2)


def test_an_open_policy_acts_as_its_file_does(controller, run, workcell, clear_frames):
    rgb, _, _ = clear_frames
    policy = open_policy(run / "policy.onnx")
    from_open_policy = Controller(run / "encoder.onnx", policy, workcell.camera, workcell.mount_from_camera)
    assert from_open_policy.metadata is policy.metadata

    controller.see(rgb)
    from_open_policy.see(rgb)
    targets = from_open_policy.act(JOINTS)
    assert targets == controller.act(JOINTS)
    assert targets != pytest.approx(JOINTS)


def test_a_policy_refuses_another_encoder(run, workcell, tmp_path):
    other = tmp_path / "other.onnx"
    protobuf_doc_string = b"\x32\x01x"  # It changes the checksum, and leaves the model valid.
    other.write_bytes((run / "encoder.onnx").read_bytes() + protobuf_doc_string)
    with pytest.raises(UserError, match=r"policy\.onnx was trained with another encoder"):
        Controller(other, run / "policy.onnx", workcell.camera, np.eye(4))
