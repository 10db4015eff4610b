"""The steps that follow a network which predicts instance masks."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, random_rotation, rigid, rotation_from_vector, transform
from perception.geometry.raster import draw_depth
from perception.runtime import PoseEstimator
from perception.runtime.pose.detector import search_views
from perception.runtime.pose.maps import mask_centroids, output_names, to_feature_map
from perception.runtime.pose.settings import CURRENT_VERSION, EstimatorSettings

CAMERA = Camera(640, 480, 600.0, 600.0, 320.0, 240.0)
BLANK_FRAME = np.zeros((480, 640, 3), np.uint8)
SETTINGS = EstimatorSettings(CURRENT_VERSION)


def with_instance_masks(oracle):
    """Adds the masks of the oracle's first instance, and moves its object coordinates to their centroids."""

    def network(inputs):
        outputs = dict(zip(output_names(1), oracle(inputs), strict=True))
        part, pose = oracle.instances[0]
        pixel_camera = Camera(len(inputs["columns"]), len(inputs["rows"]), fx=1, fy=1, cx=0, cy=0)
        masks = []
        for index, ray_from_pixel in enumerate(inputs["views"].astype(float)):
            depth, instance = oracle.render(pixel_camera, rigid(np.linalg.inv(ray_from_pixel)))
            visible = (instance == 0).astype(np.float32)
            rays = np.dstack([pixel_centres(depth.shape), np.ones(depth.shape)]) @ ray_from_pixel.T
            points = transform(invert(pose), rays * depth[..., None]) - part.centre
            means = to_feature_map(points * visible[..., None]) / (to_feature_map(visible)[..., None] + 1e-9)
            outputs["surface"][index] = part.centre + oracle.surface_scale * means
            masks.append([visible, visible])
        return [*outputs.values(), np.array(masks)]

    return network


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
    network = with_instance_masks(oracle_network([(part, truth)]))

    estimate = PoseEstimator(network, part, input_spec, settings=SETTINGS).detect(BLANK_FRAME, CAMERA)[0]

    counts_along_handle, _ = np.histogram(estimate.correspondences.points[:, 0], bins=12, range=(0.02, 0.155))
    assert counts_along_handle.all()
    assert estimate.camera_from_part == pytest.approx(truth, abs=2e-3)
    silhouette = draw_depth(part, truth, CAMERA) > 0
    assert (estimate.mask & silhouette).sum() / (estimate.mask | silhouette).sum() > 0.85


def test_a_dark_rim_on_a_dark_table_does_not_shrink_the_part(oracle_network, input_spec, mesh, rng):
    truth = rigid(random_rotation(rng), np.array([0.05, -0.03, 0.7]))
    silhouette = (draw_depth(mesh.part, truth, CAMERA) > 0).astype(np.uint8)
    frame = np.full_like(BLANK_FRAME, 2)
    frame[silhouette > 0] = 28
    rim_distance = cv2.distanceTransform(silhouette, cv2.DIST_L2, 3)
    frame[..., 0] += (rim_distance.clip(0, 8) * 20).astype(np.uint8)
    oracle = oracle_network([(mesh.part, truth)], surface_scale=1.02)

    by_colour = PoseEstimator(oracle, mesh.part, input_spec).estimate_pose(frame, CAMERA)
    by_mask = PoseEstimator(with_instance_masks(oracle), mesh.part, input_spec, settings=SETTINGS)

    assert by_colour.camera_from_part[2, 3] > 0.7 * 1.015
    assert by_mask.estimate_pose(frame, CAMERA).camera_from_part[2, 3] == pytest.approx(0.7, rel=0.012)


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
    network = with_instance_masks(oracle_network([(mesh.part, truth)]))
    calibrated = replace(SETTINGS, confidence_weights=((-1.0, 3.0, 0.0, 0.0),))
    settings = EstimatorSettings.from_stored(calibrated.to_stored())

    estimate = PoseEstimator(network, mesh.part, input_spec, settings=settings).estimate_pose(BLANK_FRAME, CAMERA, 0)

    odds = np.exp(-1) * (estimate.inlier_score + 0.02) ** 3
    assert estimate.inlier_score > 0.7
    assert estimate.confidence == pytest.approx(odds / (1 + odds))
