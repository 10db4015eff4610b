"""Depth with an encoder of colour: how it refines a pose, when it is refused, and the scale error that it reveals."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.data.photos import Photo
from perception.errors import UserError
from perception.geometry.part import Part
from perception.geometry.poses import random_rotation, rigid, rotation_from_vector, transform
from perception.geometry.raster import draw_depth
from perception.runtime import Camera, CameraFrame, PoseEstimator, Tracker
from perception.runtime.pose.settings import CURRENT_VERSION, EstimatorSettings
from perception.training.scale_error import measure_distance_scales, significant_median

CAMERA = Camera(480, 360, 450.0, 450.0, 245.0, 175.0)
BLANK_FRAME = np.zeros((360, 480, 3), np.uint8)
DISTANCE = 0.6
TRUTH = rigid(rotation_from_vector(np.array([2.0, 0.6, -0.4])), np.array([0.05, 0, DISTANCE]))


def depth_before_a_wall(part, camera_from_part, wall=DISTANCE + 0.1):
    depth = draw_depth(part, camera_from_part, CAMERA)
    return np.where(depth > 0, depth, wall)


def centre(part, camera_from_part):
    return transform(camera_from_part, part.centre)


@pytest.fixture
def make_estimator(oracle_network, input_spec, mesh):
    def make(settings=None, part=mesh.part, pose=TRUTH, surface_scale=1.0):
        settings = settings or EstimatorSettings(CURRENT_VERSION)
        network = oracle_network([(part, pose)], surface_scale, settings.has_instance_masks)
        return PoseEstimator(network, part, input_spec, settings=settings)

    return make


@pytest.mark.parametrize("version", [1, CURRENT_VERSION])
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda depth: depth * 10, "Check the depth's units"),
        (lambda depth: depth / 4, "Check the depth's units"),
        (lambda depth: np.roll(depth, 30, axis=1), "Align the depth"),
        (lambda depth: np.roll(depth, -30, axis=0), "Align the depth"),
    ],
)
def test_depth_that_disagrees_is_reported_once_and_never_moves_the_pose(
    corrupt, cause, version, make_estimator, mesh, capsys
):
    estimator = make_estimator(EstimatorSettings(version))
    depth = corrupt(depth_before_a_wall(mesh.part, TRUTH))
    from_colour = estimator.estimate_pose(BLANK_FRAME, CAMERA)

    estimate = estimator.estimate_pose(BLANK_FRAME, CAMERA, depth=depth)
    (again,) = estimator.estimate_poses(BLANK_FRAME, CAMERA, depth=depth)

    assert np.array_equal(estimate.camera_from_part, from_colour.camera_from_part)
    assert not estimate.used_depth
    assert cause in estimate.depth_conflict
    assert cause in again.depth_conflict
    assert capsys.readouterr().err.count(cause) == 1


@pytest.mark.parametrize("reading_prob", [0.01, 0.03, 0.06, 0.1])
def test_sparse_depth_in_the_wrong_units_never_moves_the_pose(reading_prob, make_estimator, mesh, rng):
    depth = 10 * depth_before_a_wall(mesh.part, TRUTH) * (rng.random(BLANK_FRAME.shape[:2]) < reading_prob)
    assert not make_estimator().estimate_pose(BLANK_FRAME, CAMERA, depth=depth).used_depth


def test_noisy_depth_with_holes_is_used_from_any_side(make_estimator, mesh, rng):
    for _ in range(8):
        pose = rigid(random_rotation(rng), TRUTH[:3, 3])
        depth = depth_before_a_wall(mesh.part, pose) + rng.normal(0, 0.004, BLANK_FRAME.shape[:2])
        depth *= rng.random(depth.shape) > 0.3
        estimate = make_estimator(pose=pose, surface_scale=0.95).estimate_pose(BLANK_FRAME, CAMERA, depth=depth)
        assert estimate.used_depth
        assert centre(mesh.part, estimate.camera_from_part) == pytest.approx(centre(mesh.part, pose), abs=0.003)


def test_the_clean_table_beside_a_flat_part_with_noisy_depth_is_no_misalignment(make_estimator, rng):
    box = trimesh.creation.box((0.1, 0.03, 0.002))
    plate = Part(np.array(box.vertices), np.array(box.faces), diameter=0.105)
    pose = rigid(translation=np.array([0, 0, DISTANCE]))
    on_plate = draw_depth(plate, pose, CAMERA) > 0
    depth = DISTANCE + on_plate * rng.normal(0, 0.008, on_plate.shape)
    assert make_estimator(part=plate, pose=pose).estimate_pose(BLANK_FRAME, CAMERA, depth=depth).used_depth


def test_colour_decides_the_direction_except_in_a_released_encoder(make_estimator, mesh):
    depth = np.roll(depth_before_a_wall(mesh.part, TRUTH) * 1.04, 2, axis=1)

    def shift_by_depth(version):
        """In pixels, from colour's own estimate. That is not exact, since the oracle's masks are whole pixels."""
        estimator = make_estimator(EstimatorSettings(version))
        from_colour = estimator.estimate_pose(BLANK_FRAME, CAMERA)
        from_both = estimator.estimate_pose(BLANK_FRAME, CAMERA, depth=depth)
        assert from_both.used_depth
        pixels = [CAMERA.project(centre(mesh.part, estimate.camera_from_part)) for estimate in (from_colour, from_both)]
        return np.linalg.norm(pixels[1] - pixels[0])

    assert shift_by_depth(CURRENT_VERSION) < 0.001
    assert shift_by_depth(1) > 0.05


def test_the_tracker_uses_a_frames_depth(make_estimator, mesh):
    too_near = rigid(translation=-0.05 * centre(mesh.part, TRUTH)) @ TRUTH

    def tracked_distance(depth):
        tracker = Tracker(make_estimator(pose=too_near), CAMERA)
        tracks = [tracker.update(CameraFrame(BLANK_FRAME, "rgb", index / 30, depth=depth)) for index in range(3)]
        return tracks[-1].camera_from_part[2, 3]

    assert tracked_distance(None) < DISTANCE - 0.02
    assert tracked_distance(depth_before_a_wall(mesh.part, TRUTH)) == pytest.approx(DISTANCE, abs=0.003)


def test_a_part_that_is_larger_than_its_mesh_is_measured_and_corrected(make_estimator, mesh):
    # The same image, but of a part that is 4% larger, and so 4% further away.
    depth = depth_before_a_wall(mesh.part, TRUTH) * 1.04
    true_centre = 1.04 * centre(mesh.part, TRUTH)

    scales = measure_distance_scales(make_estimator(), [Photo(BLANK_FRAME, CAMERA, depth)] * 5)

    assert scales == pytest.approx([1.04], abs=0.003)
    estimator = make_estimator(EstimatorSettings(CURRENT_VERSION, scales))
    for frame_depth in (None, depth):
        estimate = estimator.estimate_pose(BLANK_FRAME, CAMERA, depth=frame_depth)
        assert centre(mesh.part, estimate.camera_from_part) == pytest.approx(true_centre, abs=0.002)
    estimator.corrects_scale = False
    (uncorrected,) = estimator.estimate_poses(BLANK_FRAME, CAMERA)
    assert centre(mesh.part, uncorrected.camera_from_part) == pytest.approx(centre(mesh.part, TRUTH), abs=1e-3)


def test_depth_in_the_wrong_units_gives_no_scale_correction(make_estimator, mesh, capsys):
    photo = Photo(BLANK_FRAME, CAMERA, depth_before_a_wall(mesh.part, TRUTH) * 4)
    assert measure_distance_scales(make_estimator(), [photo] * 5) == ()
    assert "Check the depth's units" in capsys.readouterr().err


def test_few_or_scattered_ratios_give_no_scale_correction():
    assert significant_median(np.array([1.03] * 4)) == 1
    assert significant_median(np.array([0.95, 0.99, 1.01, 1.03, 1.06])) == 1
    assert significant_median(np.array([1.02, 1.03, 1.03, 1.04, 1.2])) == 1.03


def test_an_encoder_of_a_later_release_is_refused():
    stored = replace(EstimatorSettings(), version=CURRENT_VERSION + 1).to_stored()
    with pytest.raises(UserError, match="later release"):
        EstimatorSettings.from_stored(stored)
