"""Pose estimation of several overlapping instances of two parts, from depth alone."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from perception.adapt.labelling_round import label_photos
from perception.data.photos import Photo
from perception.errors import UserError
from perception.evaluate.predict import Outputs, predict
from perception.formats.bop import write_depth
from perception.formats.cameras import write_camera
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid
from perception.metrics.pose import iou, match_instances
from perception.runtime import PoseEstimator
from perception.runtime.pose.detector import search_views
from perception.runtime.pose.estimate import UNCLAIMED, instance_map

CAMERA = Camera(480, 360, 450.0, 450.0, 245.0, 175.0)


@pytest.fixture(scope="module")
def oracle(oracle_network, mesh):
    """Sees three instances of object 1, and two of the smaller object 5."""
    large = mesh.part
    small = replace(large, vertices=large.vertices * 0.7, diameter=large.diameter * 0.7, object_id=5)
    layout = [
        (large, (0, 0, 0.7)),
        (large, (0.06, 0.01, 0.78)),
        (large, (-0.05, 0.04, 0.8)),
        (small, (0, -0.06, 0.65)),
        (small, (0.2, 0.1, 0.7)),
    ]
    rng = np.random.default_rng(0)
    instances = []
    for part, centre in layout:
        pose = rigid(random_rotation(rng), np.array(centre)) @ rigid(translation=-part.centre)
        instances.append((part, pose))
    return oracle_network(instances)


@pytest.fixture(scope="module")
def estimator(oracle, input_spec):
    return PoseEstimator(oracle, oracle.parts[0], replace(input_spec, inputs="depth", crowded=True), oracle.parts)


@pytest.fixture(scope="module")
def depth(oracle):
    return oracle.render(CAMERA)[0]


def test_each_instance_is_detected_once_with_its_pose_and_mask(estimator, oracle):
    depth, visible_instance = oracle.render(CAMERA)
    estimates = estimator.estimate_poses(None, CAMERA, depth=depth)
    estimated_poses = [estimate.camera_from_part for estimate in estimates]
    true_poses = [pose for _, pose in oracle.instances]
    pairing = match_instances(estimated_poses, true_poses, estimator.part)
    assert sorted(pairing) == list(range(len(estimates)))

    labels = instance_map(estimates, CAMERA)
    for true_index, (part, pose) in enumerate(oracle.instances):
        index = pairing[true_index]
        assert estimates[index].object_id == part.object_id
        assert estimates[index].camera_from_part == pytest.approx(pose, abs=0.01)
        assert iou(labels == index + 1, visible_instance == true_index) > 0.85


def test_the_parts_share_one_pass_over_each_pyramid_level(estimator, oracle, depth):
    level_widths = [view.intrinsics.width for view in search_views(CAMERA, estimator.input_spec)]
    oracle.view_widths.clear()

    estimator.estimate_poses(None, CAMERA, min_confidence=4, depth=depth)  # Nothing passes, so nothing is refined.

    assert oracle.view_widths.count(level_widths[0]) == 1


def test_segmentation_covers_all_parts(estimator, depth):
    assert iou(estimator.segment(None, CAMERA, depth), depth > 0) > 0.8


def test_a_single_estimate_is_of_the_chosen_part(estimator, depth):
    assert estimator.estimate_pose(None, CAMERA, depth=depth).object_id == 1


def test_predict_writes_a_row_and_a_mask_label_for_each_instance(estimator, depth, tmp_path):
    write_depth(tmp_path / "in/7.png", depth)
    write_camera(tmp_path / "in/camera.json", CAMERA)
    list(predict(estimator, tmp_path / "in", None, Outputs(csv=tmp_path / "poses.csv", masks=tmp_path / "masks"), 0.2))

    _header, *rows = csv.reader((tmp_path / "poses.csv").read_text().splitlines())
    image_and_object_ids = sorted(row[1:3] for row in rows)
    assert image_and_object_ids == [["7", "1"]] * 3 + [["7", "5"]] * 2
    labels = set(np.unique(Image.open(tmp_path / "masks/7.png")))
    assert labels - {UNCLAIMED} == set(range(6))


def test_missing_or_integer_depth_is_refused(estimator, depth):
    with pytest.raises(UserError, match="no depth image"):
        estimator.estimate_poses(None, CAMERA)
    with pytest.raises(UserError, match="floats, in metres"):
        estimator.estimate_poses(None, CAMERA, depth=depth.astype(np.uint16))


@pytest.mark.parametrize("crowded", [True, False])
def test_a_pseudo_labelling_round_labels_every_instance_as_its_own_part(
    crowded, oracle, oracle_network, input_spec, rng
):
    instances = oracle.instances if crowded else [oracle.instances[0], oracle.instances[4]]
    network = oracle_network(instances)
    estimator = PoseEstimator(network, network.parts[0], replace(input_spec, crowded=crowded), network.parts)
    photo = Photo(np.zeros((CAMERA.height, CAMERA.width, 3), np.uint8), CAMERA)

    labels = label_photos(estimator, [photo], [], rng)

    assert len(labels) == len(instances)
    for part, pose in instances:
        (label,) = [label for label in labels if np.allclose(label.camera_from_part, pose, atol=0.02)]
        assert network.parts[label.part_index] is part
        assert not len(label.hard_negatives)
