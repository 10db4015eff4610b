"""BOP's matching of poses and COCO's mAP, against hand-worked values."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.formats.bop import Target
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import random_rotation, rigid, transform
from perception.metrics.detection import AveragePrecision
from perception.metrics.matching import count_correct, count_correct_by_add, count_matches
from perception.metrics.pose_errors import add_error, mspd_error, mssd_error
from perception.scene.symmetries import declare_symmetries

BOX = trimesh.creation.box((0.2, 0.1, 0.2))
PART = Part(np.array(BOX.vertices), np.array(BOX.faces), diameter=0.3)
CAMERA = Camera.centred(640, 480, 500.0)


def pose_at(x):
    return rigid(translation=np.array([x, 0, 1.1]))


def test_the_more_confident_estimate_chooses_first_and_only_below_the_threshold():
    errors = np.array([[0.3, 0.4], [0.1, 0.9]])
    assert count_matches(errors, 0.2) == 1
    assert count_matches(errors, 0.5) == 1  # The first estimate has taken the only target that suits the second.
    assert count_matches(errors, 1.0) == 2
    assert count_matches(errors[:0], 1.0) == count_matches(errors[:, :0], 1.0) == 0


def test_a_wrong_pose_on_a_target_leaves_it_to_a_right_one():
    flipped = pose_at(0) @ np.diag([-1.0, -1, 1, 1])
    assert count_correct([flipped, pose_at(0)], [pose_at(0), pose_at(0.5)], PART, CAMERA) == (1, 1, 1)


def test_recalls_are_averaged_over_the_thresholds():
    # 36 mm are 0.12 diameters, and 18 pixels at the box's near face.
    assert count_correct([pose_at(0.036)], [pose_at(0)], PART, CAMERA) == pytest.approx((0, 0.8, 0.7))


def test_recalls_take_only_as_many_estimates_as_there_are_targets():
    estimates = [pose_at(0.5), pose_at(0)]
    assert count_correct(estimates, [pose_at(0)], PART, CAMERA) == (0, 0, 0)
    assert count_correct_by_add(estimates, [pose_at(0)], PART) == 1


def test_the_bounds_that_skip_symmetries_and_far_pairs_change_no_error(mesh, rng):
    part = declare_symmetries(mesh.part, "z:6,x:2")
    for _ in range(20):
        truth = rigid(random_rotation(rng), np.array([0, 0, 1.0]))
        estimate = rigid(random_rotation(rng), truth[:3, 3] + rng.normal(0, 0.5 * part.diameter, 3))
        points = transform(estimate, part.vertices)
        symmetric_points = np.array([transform(pose, part.vertices) for pose in truth @ part.symmetries])
        mssd = np.linalg.norm(symmetric_points - points, axis=2).max(axis=1).min() / part.diameter
        mspd = np.linalg.norm(CAMERA.project(symmetric_points) - CAMERA.project(points), axis=2).max(axis=1).min()
        add = add_error(estimate, truth, part)

        assert mssd_error(estimate, truth, part, limit=1.001 * mssd) == pytest.approx(mssd)
        assert mspd_error(estimate, truth, part, CAMERA, limit=1.001 * mspd) == pytest.approx(mspd)
        assert add_error(estimate, truth, part, limit=1.001 * add) == add


def square(left, width=20):
    mask = np.zeros((40, 100), bool)
    mask[10:30, left : left + width] = True
    return mask


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_map_falls_with_loose_and_false_detections_but_not_with_hidden_parts(kind):
    label = Target(1, np.eye(4), 1.0, None)

    def percent(*detections):
        precision = AveragePrecision(kind)
        precision.add_label(0, label, square(0))
        precision.add_label(0, replace(label, visible_fraction=0.05), square(70))
        for confidence, mask in detections:
            precision.add_detection(0, 1, confidence, mask)
        return precision.percent()

    assert percent() == 0
    assert percent((0.5, square(0))) == pytest.approx(100)
    assert percent((0.5, square(0, width=30))) == pytest.approx(40)  # An IoU of 2/3 passes four thresholds.
    assert percent((0.5, square(0)), (0.9, square(35))) == pytest.approx(50)
    assert percent((0.5, square(0)), (0.9, square(70))) == pytest.approx(100)
