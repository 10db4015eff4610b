"""The steps that follow a network which predicts instance masks."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.pnp import solve_pose
from perception.geometry.poses import random_rotation, rigid, rotation_from_vector, transform
from perception.geometry.raster import draw_depth
from perception.runtime import PoseEstimator
from perception.runtime.pose.detector import search_views
from perception.runtime.pose.edges import estimate_edges_from_mask
from perception.runtime.pose.estimate import suppress_duplicates
from perception.runtime.pose.maps import mask_centroids
from perception.runtime.pose.settings import CURRENT_VERSION, EstimatorSettings

CAMERA = Camera(640, 480, 600.0, 600.0, 320.0, 240.0)
BLANK_FRAME = np.zeros((480, 640, 3), np.uint8)
SETTINGS = EstimatorSettings(CURRENT_VERSION)


def test_a_centroid_is_that_of_the_mask_within_its_feature_map_pixel():
    mask = np.zeros((4, 8), np.float32)
    mask[:2, 3] = 1
    assert mask_centroids(mask)[0] == pytest.approx(np.array([(3, 0.5), (5.5, 1.5)]), abs=0.01)


def test_a_handle_thinner_than_a_feature_map_pixel_gives_correspondences_all_along(oracle_network, input_spec):
    head = trimesh.creation.box((0.025, 0.06, 0.025))
    handle = trimesh.creation.box((0.16, 0.0035, 0.0035), rigid(translation=np.array([0.08, 0.02, 0])))
    key = trimesh.util.concatenate([head, handle])
    part = Part(np.array(key.vertices), np.array(key.faces), diameter=0.18)
    truth = rigid(rotation_from_vector(np.array([0.3, 0.2, 0.5])), np.array([-0.05, 0, 0.6]))
    network = oracle_network([(part, truth)], has_instance_masks=True)

    estimate = PoseEstimator(network, part, input_spec, settings=SETTINGS).detect(BLANK_FRAME, CAMERA)[0]

    counts_along_handle, _ = np.histogram(estimate.correspondences.points[:, 0], bins=12, range=(0.02, 0.155))
    assert counts_along_handle.all()
    assert estimate.camera_from_part == pytest.approx(truth, abs=2e-3)
    silhouette = draw_depth(part, truth, CAMERA) > 0
    assert (estimate.mask & silhouette).sum() / (estimate.mask | silhouette).sum() > 0.85


def test_the_contour_fit_halves_the_distance_error_of_the_correspondences(oracle_network, input_spec, mesh, rng):
    truth = rigid(random_rotation(rng), np.array([0.05, -0.03, 0.7]))
    frame = rng.integers(90, 130, BLANK_FRAME.shape, np.uint8)
    frame[draw_depth(mesh.part, truth, CAMERA) > 0] = (220, 120, 30)
    network = oracle_network([(mesh.part, truth)], surface_scale=1.03, has_instance_masks=True)
    estimator = PoseEstimator(network, mesh.part, input_spec, settings=SETTINGS)

    assert estimator.detect(frame, CAMERA)[0].camera_from_part[2, 3] > 0.7 * 1.026
    assert estimator.estimate_pose(frame, CAMERA).camera_from_part[2, 3] == pytest.approx(0.7, rel=0.015)
    network.surface_scale = 1.0
    assert estimator.estimate_pose(frame, CAMERA).camera_from_part[2, 3] == pytest.approx(0.7, rel=0.004)


def test_the_final_crops_give_no_bias_to_a_network_that_leans_towards_its_usual_size(
    oracle_network, input_spec, mesh, rng
):
    part = mesh.part
    truth = rigid(random_rotation(rng), np.array([0, 0, 0.7])) @ rigid(translation=-part.centre)
    oracle = oracle_network([(part, truth)], has_instance_masks=True)

    def leaning_network(inputs):
        outputs = []
        for ray_from_pixel in inputs["views"]:
            span = part.diameter / 0.7 / np.linalg.norm(ray_from_pixel[:, 0]) / input_spec.size
            oracle.surface_scale = (span / input_spec.span) ** 0.2
            outputs.append(oracle(inputs | {"views": ray_from_pixel[None]}))
        return [np.concatenate(arrays) for arrays in zip(*outputs, strict=True)]

    estimator = PoseEstimator(leaning_network, part, input_spec, settings=SETTINGS)
    found = estimator.estimate_pose(BLANK_FRAME, CAMERA).correspondences

    pose = solve_pose(found.points, found.pixels, found.weights, found.view.intrinsics, found.inlier_threshold)
    assert np.linalg.norm(transform(pose, part.centre)) == pytest.approx(0.7, rel=0.005)


def test_a_mask_that_takes_in_a_neighbour_does_not_suppress_it(oracle_network, input_spec, mesh):
    part = mesh.part
    estimates = []
    for x in (0, 0.35 * part.diameter):
        pose = rigid(translation=np.array([x, x, 0.7]) - part.centre)
        network = oracle_network([(part, pose)], has_instance_masks=True)
        estimates += PoseEstimator(network, part, input_spec, settings=SETTINGS).detect(BLANK_FRAME, CAMERA)[:1]
    first, neighbour = estimates
    whole_crop = replace(first.correspondences, mask=np.ones_like(first.correspondences.mask))
    greedy = replace(first, correspondences=whole_crop, confidence=1.0)
    assert (greedy.mask & neighbour.mask).sum() > neighbour.mask.sum() / 2

    kept = suppress_duplicates([first, neighbour, greedy], [part])

    assert [id(estimate) for estimate in kept] == [id(greedy), id(neighbour)]


@pytest.mark.parametrize("striped_side", ["part", "background"])
def test_stripes_on_one_side_of_an_edge_are_not_taken_for_it(striped_side):
    """The edge is 2 pixels from where the blurred mask puts it, and is weaker than the stripes."""
    columns = np.arange(64)
    stripes = 120 + 50 * (columns % 2)
    is_striped = columns < 34 if striped_side == "part" else columns >= 30
    grey = np.where(is_striped, stripes, 135)
    image = np.tile(grey[:, None], (8, 1, 3)).astype(np.float32)
    mask = np.tile(1 / (1 + np.exp((columns - 31.5) / 2)), (8, 1)).astype(np.float32)

    (edges,) = estimate_edges_from_mask(image, mask, np.array([[31.5, 4]]), np.array([[1.0, 0]]), np.ones(1), 1.0)

    expected_offset = edges @ np.linspace(-14, 14, 29)
    assert expected_offset == pytest.approx(2 if striped_side == "part" else -2, abs=1.5)


@pytest.mark.parametrize("enlargement", [1, 2, 4])
@pytest.mark.parametrize("grainy_side", ["part", "background"])
def test_an_enlarged_edge_is_not_pushed_towards_its_plainer_side(grainy_side, enlargement):
    rng = np.random.default_rng(0)
    is_part = np.arange(64) < 32
    is_grainy = is_part if grainy_side == "part" else ~is_part
    frame = np.where(is_part, 180, 80)[:, None] + is_grainy[:, None] * rng.normal(0, 15, (64, 64, 3))
    sensor_noise = rng.normal(0, 1, frame.shape)
    frame = cv2.GaussianBlur(frame, (0, 0), 0.9) + sensor_noise
    image = cv2.resize(frame.astype(np.float32), None, fx=enlargement, fy=enlargement)
    side = len(image)
    middle = (side - 1) / 2
    mask = np.tile(1 / (1 + np.exp((np.arange(side) - middle) / 2)), (side, 1)).astype(np.float32)
    pixels = np.column_stack([np.full(side, middle), np.arange(side)])

    edges = estimate_edges_from_mask(image, mask, pixels, np.tile([1.0, 0], (side, 1)), np.ones(side), enlargement)

    offset_in_frame = np.mean(edges @ np.linspace(-14, 14, 29)) / enlargement
    assert offset_in_frame == pytest.approx(0, abs=0.15)


def test_a_crop_of_any_enlargement_has_an_edge_distribution():
    image = np.zeros((8, 64, 3), np.float32)
    mask = np.tile(np.arange(64) < 32, (8, 1)).astype(np.float32)

    (edges,) = estimate_edges_from_mask(image, mask, np.array([[31.5, 4]]), np.array([[1.0, 0]]), np.ones(1), 1e15)

    assert edges.argmax() == 14


def test_a_small_part_is_searched_for_at_a_size_that_was_trained_on(input_spec):
    nut_pixels = CAMERA.fx * 0.011 / 0.5

    def largest_size(views):
        return nut_pixels * views[0].intrinsics.fx / CAMERA.fx

    usual_views = search_views(CAMERA, input_spec)
    assert largest_size(usual_views) < input_spec.smallest / 2
    assert largest_size(search_views(CAMERA, input_spec, diameter=0.011)) > input_spec.smallest
    assert search_views(CAMERA, input_spec, diameter=0.1)[0].intrinsics == usual_views[0].intrinsics


def test_the_stored_weights_turn_the_inlier_score_into_the_confidence(oracle_network, input_spec, mesh, rng):
    truth = rigid(random_rotation(rng), np.array([0, 0, 0.7]))
    network = oracle_network([(mesh.part, truth)], has_instance_masks=True)
    calibrated = replace(SETTINGS, confidence_weights=((-1.0, 3.0, 0.0, 0.0),))
    settings = EstimatorSettings.from_stored(calibrated.to_stored())

    estimate = PoseEstimator(network, mesh.part, input_spec, settings=settings).estimate_pose(BLANK_FRAME, CAMERA, 0)

    odds = np.exp(-1) * (estimate.inlier_score + 0.02) ** 3
    assert estimate.inlier_score > 0.7
    assert estimate.confidence == pytest.approx(odds / (1 + odds))
