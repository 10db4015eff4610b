import shutil

import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid, transform
from perception.geometry.raster import draw_depth
from perception.runtime import Controller, PoseEstimator, load_pose_estimator, read_camera
from perception.runtime.control.held_pose import HeldPose
from perception.runtime.pose.maps import InputSpec
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(640, 480, 570.0, 575.0, 335.0, 230.0)
FRAME = np.zeros((480, 640, 3), np.uint8)


def test_the_chain_recovers_exact_poses_anywhere_in_the_frame(perfect_network, mesh, rng):
    for distance in (0.25, 0.5, 1.0, 1.8):
        truth = rigid(random_rotation(rng), CAMERA.rays(rng.uniform((100, 100), (540, 380))) * distance)
        estimate = PoseEstimator(perfect_network(mesh.part, truth), mesh.part, InputSpec(96, 0.9, 17)).estimate_pose(
            FRAME, CAMERA
        )
        assert estimate.camera_from_part == pytest.approx(truth, abs=1e-3)
        assert estimate.confidence > 0.8


@pytest.mark.parametrize("symmetry", ["z:4,x:2", "z:round"])
def test_views_that_name_different_twins_give_one_exact_pose(symmetry, perfect_network, mesh, rng):
    part = declare_symmetries(mesh.part, symmetry)
    truth = rigid(random_rotation(rng), np.array([0.1, 0.05, 0.7]))

    def network(inputs):
        outputs = perfect_network(part, truth)(inputs)
        outputs[3] = np.array([transform(rng.choice(part.symmetries), surface) for surface in outputs[3]])
        return outputs

    estimate = PoseEstimator(network, part, InputSpec(96, 0.9, 17)).estimate_pose(FRAME, CAMERA)
    assert np.abs(truth @ part.symmetries - estimate.camera_from_part).max(axis=(1, 2)).min() < 2e-3
    assert estimate.confidence > 0.7


@pytest.mark.parametrize(("hidden", "error_left"), [(False, 0.025), (True, 0.03)])
def test_the_images_edges_correct_a_network_that_misjudges_the_distance(hidden, error_left, perfect_network, mesh, rng):
    for _ in range(3):
        truth = rigid(random_rotation(rng), np.array([0.05, -0.03, 0.7]))
        frame = rng.integers(90, 130, FRAME.shape, np.uint8)
        rows, columns = np.nonzero(draw_depth(mesh.part, truth, CAMERA))
        frame[rows, columns] = (220, 120, 30)
        if hidden:
            frame[int(np.percentile(rows, 85)) :] = (20, 20, 200)
        network = perfect_network(mesh.part, rigid(truth[:3, :3], truth[:3, 3] * 1.04))
        estimate = PoseEstimator(network, mesh.part, InputSpec(96, 0.9, 17)).estimate_pose(frame, CAMERA)
        assert estimate.camera_from_part[2, 3] == pytest.approx(0.7, rel=error_left)  # The sure matches still count.


def test_a_part_outside_the_frame_is_not_found(perfect_network, mesh):
    network = perfect_network(mesh.part, rigid(translation=np.array([5, 0, 1.0])))
    assert PoseEstimator(network, mesh.part, InputSpec(96, 0.9, 17)).estimate_pose(FRAME, CAMERA) is None


@pytest.mark.parametrize(("frame", "message"), [(FRAME / 255, "uint8 RGB"), (FRAME[:240], "camera is for 640x480")])
def test_a_wrong_frame_is_refused(frame, message, run):
    with pytest.raises(UserError, match=message):
        load_pose_estimator(run / "encoder.onnx").estimate_pose(frame, CAMERA)


def test_the_belief_keeps_a_good_sighting_over_a_poor_one_until_it_is_old():
    belief, only = HeldPose(1), np.array([0])
    good, poor = (rigid(translation=np.array([x, 0, 0]))[None] for x in (1.0, 2.0))
    belief.offer(only, good, np.array([0.8]))
    belief.wait(0.5)
    belief.offer(only, poor, np.array([0.4]))
    assert (belief.base_from_part[0, 0, 3], belief.age[0]) == (1, 0.5)
    belief.wait(3)
    belief.offer(only, poor, np.array([0.4]))
    assert (belief.base_from_part[0, 0, 3], belief.age[0]) == (2, 0)
    belief.wait(5.1)
    assert belief.confidence[0] == 0


def test_the_controller_binds_joints_by_name_and_holds_still_until_it_sees(run):
    camera = read_camera(run / "stand_in/camera.json")
    controller = Controller(run / "encoder.onnx", run / "policy.onnx", camera, np.eye(4))
    joints = {"wrist": 1.0, "pan": 0.25, "elbow": 1.5, "shoulder": -0.5}
    assert controller.act(joints) == joints
    with pytest.raises(UserError, match="no reading for shoulder"):
        controller.act({"wrist": 1.0, "pan": 0.25, "elbow": 1.5})


def test_a_policy_refuses_another_encoder(run, tmp_path):
    other = shutil.copy(run / "encoder.onnx", tmp_path / "other.onnx")
    other.write_bytes(other.read_bytes() + b"\x32\x01x")  # Adds a doc string to the protobuf.
    with pytest.raises(UserError, match="another encoder"):
        Controller(other, run / "policy.onnx", CAMERA, np.eye(4))
