"""BOP's pose errors and recalls, against hand-worked values for a box."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import trimesh

from perception.formats.bop import Target
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import rigid, rotation_about_z
from perception.metrics.matching import CorrectCounts
from perception.metrics.pose import PoseErrors, match_targets, pose_errors, scored_targets, summarise

BOX = trimesh.creation.box((0.2, 0.1, 0.2))
PART = Part(np.array(BOX.vertices), np.array(BOX.faces), diameter=0.3)
CAMERA = Camera.centred(320, 240, 500.0)
TRUTH = rigid(translation=np.array([0, 0, 1.1]))


def test_the_errors_of_a_sideways_shift():
    errors = pose_errors(rigid(translation=np.array([0.03, 0, 1.1])), TRUTH, PART, CAMERA)
    # The near face is 1 m away and 100 pixels wide. It moves by 15 of 320 pixels, which is 30 of 640.
    expected = PoseErrors(add=0.1, mssd=0.1, mspd=30, rotation=0, translation=0.03, silhouette_iou=85 / 115)
    assert asdict(errors) == pytest.approx(asdict(expected))


def test_only_declared_symmetries_cancel_an_error():
    flip = rigid(rotation_about_z(np.pi))
    assert pose_errors(TRUTH @ flip, TRUTH, PART, CAMERA).rotation == pytest.approx(np.pi)

    flip_symmetric = replace(PART, discrete_symmetries=flip[None])
    errors = pose_errors(TRUTH @ flip, TRUTH, flip_symmetric, CAMERA)
    assert [errors.add, errors.mssd, errors.mspd, errors.rotation] == pytest.approx([0] * 4, abs=1e-6)

    round_about_z = replace(PART, symmetry_axes=np.array([[[0, 0, 1.0], [0, 0, 0]]]))
    assert pose_errors(TRUTH @ rigid(rotation_about_z(1.0)), TRUTH, round_about_z, CAMERA).mssd < 0.01


def test_recalls_count_a_missing_estimate_as_a_miss_and_medians_leave_it_out():
    errors = PoseErrors(add=0.05, mssd=0.12, mspd=22, rotation=np.radians(6), translation=0.01, silhouette_iou=0.8)
    assert summarise([errors, None], [CorrectCounts(1, 0.8, 0.6), CorrectCounts(0, 0, 0)]) == {
        "targets": 2,
        "found": 1,
        "add_recall": 50,
        "mssd_recall": 40,
        "mspd_recall": 30,
        "median_rotation_deg": pytest.approx(6),
        "mean_rotation_deg": pytest.approx(6),
        "median_translation_m": 0.01,
        "silhouette_iou": 0.4,
    }
    only_misses = summarise([None], [CorrectCounts(0, 0, 0)])
    assert only_misses["mspd_recall"] == 0
    assert only_misses["median_rotation_deg"] is None


def test_one_estimate_is_matched_to_only_the_nearest_target():
    far_truth = rigid(translation=np.array([0.3, 0, 1.1]))
    far_errors, near_errors = match_targets(TRUTH, [far_truth, TRUTH], PART, CAMERA)
    assert far_errors is None
    assert near_errors.add == 0


def test_only_sufficiently_visible_labels_of_this_part_count():
    visible = Target(1, TRUTH, 0.1, None)
    barely_visible = Target(1, TRUTH, 0.09, None)
    other_part = Target(2, TRUTH, 1.0, None)
    (counted,) = scored_targets([visible, barely_visible, other_part], PART)
    assert counted is visible
