import json
import shutil

import numpy as np
import pytest
import trimesh

from perception.evaluate.replay import table_error, table_under
from perception.evaluate.sweep import sweep_policy
from perception.formats.bop import read_targets
from perception.formats.cameras import read_camera
from perception.geometry.poses import invert, orbit, transform


def test_the_table_is_found_under_objects_of_any_height():
    camera_from_table = invert(orbit(np.zeros(3), 1.0, 0.3, 0.7))
    places = [(-0.2, 0, 0.05), (0.2, 0.1, 0.2), (0, -0.2, 0.1)]
    boxes = [
        trimesh.creation.box((0.06, 0.06, height)).vertices + np.array([x, y, height / 2]) for x, y, height in places
    ]
    plane = table_under([transform(camera_from_table, box) for box in boxes])
    assert plane == pytest.approx(invert(camera_from_table)[2])


def test_the_tables_error_follows_the_labels(rng):
    camera_from_table, box = (
        invert(orbit(np.zeros(3), 1.0, 0.3, 0.7)),
        trimesh.creation.box((0.06, 0.06, 0.06)).vertices,
    )

    def photos(error):
        places = rng.normal(0, (0.15, 0.15, error), (40, 6, 3))
        return [[transform(camera_from_table, box + place) for place in one] for one in places]

    assert table_error(photos(0)) == pytest.approx(0, abs=1e-6)
    assert 0.004 < table_error(photos(0.005)) < 0.012


def test_a_sweep_finds_that_a_nominal_policy_breaks_on_a_wrong_calibration(run):
    parameters = sweep_policy(run / "policy.onnx", 12, 0)["parameters"]
    assert parameters["hand_eye_turn"]["breaks_above"] > 0.02
    assert parameters["joint_resolution"]["breaks_above"] is None


def test_replay_reaches_for_the_part_in_each_photo(run, workcell, sim2real, mistake, tmp_path):
    """The photos are the stand-in's, and two more labels stand on its table."""
    scene = shutil.copytree(run / "stand_in/test/000000", tmp_path / "test/000000")
    shutil.copytree(run / "synthetic/models", tmp_path / "models")
    assert "2 other labelled objects" in mistake("evaluate", run / "policy.onnx", scene)
    shutil.copy(tmp_path / "models/obj_000001.ply", tmp_path / "models/obj_000002.ply")
    assert read_camera(run / "stand_in/camera.json") == workcell.camera
    labels, rng = json.loads((scene / "scene_gt.json").read_text()), np.random.default_rng(0)
    for listed in labels.values():
        for place in ([0.2, -0.2], [0.5, 0.2], [0.2, 0.2]):
            pose = invert(workcell.mount_from_camera) @ workcell.place_part(rng, np.array(place))
            listed.append(
                {"obj_id": 2, "cam_R_m2c": pose[:3, :3].ravel().tolist(), "cam_t_m2c": list(pose[:3, 3] * 1000)}
            )
    (scene / "scene_gt.json").write_text(json.dumps(labels))
    (scene / "scene_gt_info.json").unlink()
    sim2real("evaluate", run / "policy.onnx", scene, "--json", tmp_path / "j")
    scores = json.loads((tmp_path / "j").read_text())
    assert (scores["photos"], scores["lies_on_object"]) == (len(read_targets(scene)), None)
    assert scores["median_distance_m"] < 0.03 < 0.06 < scores["with_photos_shuffled"]["median_distance_m"]
