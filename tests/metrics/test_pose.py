from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.formats.bop import Target
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import rigid, rotation_about_z
from perception.metrics.pose import PoseErrors, countable, match_targets, pose_errors, summarise

BOX = trimesh.creation.box((0.2, 0.1, 0.2))
PART = Part(np.array(BOX.vertices), np.array(BOX.faces), 0.3)
CAMERA = Camera.centred(320, 240, 500.0)
TRUTH = rigid(translation=np.array([0, 0, 1.1]))


def test_a_sideways_shift_by_hand():
    errors = pose_errors(rigid(translation=np.array([0.03, 0, 1.1])), TRUTH, PART, CAMERA)
    # The near face is 1 m away: 15 of 320 pixels, which is 30 of 640. It is 100 pixels wide.
    assert vars(errors) == pytest.approx(
        {"add": 0.1, "mssd": 0.1, "mspd": 30, "rotation": 0, "translation": 0.03, "silhouette_iou": 85 / 115}
    )


def test_symmetries_forgive_only_what_they_declare():
    flip = rigid(rotation_about_z(np.pi))
    assert pose_errors(TRUTH @ flip, TRUTH, PART, CAMERA).rotation == pytest.approx(np.pi)
    forgiven = pose_errors(TRUTH @ flip, TRUTH, replace(PART, discrete_symmetries=flip[None]), CAMERA)
    assert [forgiven.add, forgiven.mssd, forgiven.mspd, forgiven.rotation] == pytest.approx([0] * 4, abs=1e-6)
    turned = replace(PART, symmetry_axes=np.array([[[0, 0, 1.0], [0, 0, 0]]]))
    assert pose_errors(TRUTH @ rigid(rotation_about_z(1.0)), TRUTH, turned, CAMERA).mssd < 0.01


def test_recalls_count_a_missing_estimate_as_a_miss():
    scores = summarise([PoseErrors(0.05, 0.12, 22, 0.1, 0.01, 0.8), None])
    assert [scores[key] for key in ("add_recall", "mssd_recall", "mspd_recall", "silhouette_iou")] == [50, 40, 30, 0.4]
    assert summarise([None])["mspd_recall"] == 0


def test_one_estimate_serves_one_target():
    far, near = match_targets(TRUTH, [rigid(translation=np.array([0.3, 0, 1.1])), TRUTH], PART, CAMERA)
    assert far is None
    assert near.add == 0


def test_only_this_parts_visible_labels_count():
    labels = [Target(1, TRUTH, 0.1, None), Target(1, TRUTH, 0.09, None), Target(2, TRUTH, 1.0, None)]
    assert [label.visible_fraction for label in countable(labels, PART)] == [0.1]
