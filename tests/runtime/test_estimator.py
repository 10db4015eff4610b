"""Pose estimation of one instance in one frame."""

import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid, transform
from perception.geometry.raster import draw_depth
from perception.runtime import PoseEstimator, load_pose_estimator
from perception.runtime.pose.maps import output_names
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(640, 480, 570.0, 575.0, 335.0, 230.0)
BLANK_FRAME = np.zeros((480, 640, 3), np.uint8)


def test_exact_poses_are_recovered_anywhere_in_the_frame(oracle_estimator, mesh, rng):
    for distance in (0.25, 0.5, 1.0, 1.8):
        rotation = random_rotation(rng)
        pixel = rng.uniform((100, 100), (540, 380))
        truth = rigid(rotation, CAMERA.rays(pixel) * distance)
        estimate = oracle_estimator(mesh.part, truth).estimate_pose(BLANK_FRAME, CAMERA)
        assert estimate.camera_from_part == pytest.approx(truth, abs=1e-3)
        assert estimate.confidence > 0.8


@pytest.mark.parametrize("symmetry", ["z:4,x:2", "z:round"])
def test_crops_that_predict_different_symmetric_poses_give_one_exact_pose(
    symmetry, oracle_network, input_spec, mesh, rng
):
    part = declare_symmetries(mesh.part, symmetry)
    truth = rigid(random_rotation(rng), np.array([0.1, 0.05, 0.7]))
    oracle = oracle_network([(part, truth)])

    def inconsistent_network(inputs):
        outputs = dict(zip(output_names(1), oracle(inputs), strict=True))
        surfaces = [transform(rng.choice(part.symmetries), surface) for surface in outputs["surface"]]
        outputs["surface"] = np.array(surfaces)
        return list(outputs.values())

    estimate = PoseEstimator(inconsistent_network, part, input_spec).estimate_pose(BLANK_FRAME, CAMERA)
    error_by_symmetry = np.abs(truth @ part.symmetries - estimate.camera_from_part).max(axis=(1, 2))
    assert error_by_symmetry.min() < 2e-3
    assert estimate.confidence > 0.7


@pytest.mark.parametrize(("occluded", "remaining_error"), [(False, 0.025), (True, 0.03)])
def test_contour_fitting_reduces_a_distance_error_of_four_percent(
    occluded, remaining_error, oracle_estimator, mesh, rng
):
    """Some of the error remains, because the network's confident correspondences are part of the fit."""
    for _ in range(3):
        truth = rigid(random_rotation(rng), np.array([0.05, -0.03, 0.7]))
        frame = rng.integers(90, 130, BLANK_FRAME.shape, np.uint8)
        rows, columns = np.nonzero(draw_depth(mesh.part, truth, CAMERA))
        frame[rows, columns] = (220, 120, 30)
        if occluded:
            frame[int(np.percentile(rows, 85)) :] = (20, 20, 200)
        too_far = rigid(truth[:3, :3], truth[:3, 3] * 1.04)
        estimate = oracle_estimator(mesh.part, too_far).estimate_pose(frame, CAMERA)
        assert estimate.camera_from_part[2, 3] == pytest.approx(0.7, rel=remaining_error)


def test_depth_corrects_the_distance_despite_holes_and_outliers(oracle_estimator, mesh, rng):
    camera = Camera(480, 360, 450.0, 450.0, 245.0, 175.0)
    frame = np.zeros((360, 480, 3), np.uint8)
    truth = rigid(random_rotation(rng), np.array([0.1, 0, 0.8]))
    estimator = oracle_estimator(mesh.part, truth, surface_scale=0.95)
    corruption = rng.choice([1, np.nan, 0, 2], (360, 480), p=[0.7, 0.1, 0.1, 0.1])
    depth = draw_depth(mesh.part, truth, camera) * corruption

    without_depth = estimator.estimate_pose(frame, camera)
    with_depth = estimator.estimate_pose(frame, camera, depth=depth)
    assert abs(without_depth.camera_from_part[2, 3] - 0.8) > 0.02
    assert with_depth.camera_from_part[2, 3] == pytest.approx(0.8, abs=0.003)


def test_a_part_outside_the_frame_is_not_detected(oracle_estimator, mesh):
    estimator = oracle_estimator(mesh.part, rigid(translation=np.array([5, 0, 1.0])))
    assert estimator.estimate_pose(BLANK_FRAME, CAMERA) is None


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (BLANK_FRAME / 255, "uint8 RGB"),
        (BLANK_FRAME[:240], "camera is for 640x480"),
        (None, "needs a colour frame"),
    ],
)
def test_a_wrong_frame_is_refused(frame, message, run):
    with pytest.raises(UserError, match=message):
        load_pose_estimator(run / "encoder.onnx").estimate_pose(frame, CAMERA)
