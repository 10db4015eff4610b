import shutil

import numpy as np
import pytest

from perception.formats.bop import read_targets
from perception.formats.files import read_json, write_json

SCENE = "stand_in/test/000000"


@pytest.fixture
def evaluate(run, sim2real, tmp_path):
    """Scores the demo's encoder on a scene, and returns the scores."""

    def call(scene):
        sim2real("evaluate", run / "encoder.onnx", scene, "--json", tmp_path / "scores.json")
        return read_json(tmp_path / "scores.json")

    return call


def test_the_scores_are_those_that_the_release_measured(run, evaluate):
    released_scores = read_json(run / "metrics.json")["stand_in_scene"]

    scores = evaluate(run / "stand_in/test")

    assert list(scores) == ["format_version", *released_scores, "detection", "fitted_to_depth"]
    assert scores["mask_kind"] == "visible"
    assert scores["mask_iou"] == pytest.approx(released_scores["mask_iou"], abs=0.02)
    assert scores["mspd_recall"] == pytest.approx(released_scores["mspd_recall"], abs=5)


def test_the_recall_is_zero_when_the_labels_are_moved(run, evaluate, tmp_path):
    scene = shutil.copytree(run / SCENE, tmp_path / "moved")
    labels = read_json(scene / "scene_gt.json")
    for (label,) in labels.values():
        label["cam_t_m2c"][0] += 200
    write_json(scene / "scene_gt.json", labels)

    assert evaluate(scene)["mspd_recall"] == 0


def test_a_scene_that_gives_the_part_another_id_is_noticed(run, sim2real, tmp_path):
    scene = shutil.copytree(run / SCENE, tmp_path / "scene", ignore=shutil.ignore_patterns("mask*", "*_info.json"))
    labels = read_json(scene / "scene_gt.json")
    # The part becomes object 8, and its own id goes to an object 20 cm away.
    for image_labels in labels.values():
        (part,) = image_labels
        elsewhere = np.add(part["cam_t_m2c"], (200, 0, 0)).tolist()
        image_labels.append(part | {"cam_t_m2c": elsewhere})
        part["obj_id"] = 8
    write_json(scene / "scene_gt.json", labels)

    assert "use --object-id 8" in sim2real("evaluate", run / "encoder.onnx", scene)
    printed = sim2real("evaluate", run / "encoder.onnx", scene, "--object-id", 8)
    assert "Warning" not in printed
    assert "Mask IoU (silhouette)" in printed


def test_an_absent_object_and_overlays_among_the_images_are_refused(run, mistake):
    command = ["evaluate", run / "encoder.onnx", run / SCENE]
    assert "shows objects [1]" in mistake(*command, "--object-id", 5)
    assert "among the input images" in mistake(*command, "--overlay", run / SCENE / "rgb")


@pytest.mark.real
def test_the_desk_scene_reads_as_rigid_poses_in_metres(shared):
    labels_by_image = read_targets(shared / "real/desk/test/000002")
    poses = np.array([label.camera_from_part for labels in labels_by_image.values() for label in labels])
    assert np.linalg.det(poses) == pytest.approx(1)
    depths = poses[:, 2, 3]
    assert 0.3 < depths.min() < depths.max() < 1.6
