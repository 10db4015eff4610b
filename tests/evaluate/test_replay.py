import shutil

import numpy as np
import pytest
import trimesh

from perception.evaluate.replay import table_error, table_under
from perception.formats.bop import read_targets
from perception.formats.cameras import read_camera
from perception.formats.files import read_json, write_json
from perception.geometry.poses import invert, orbit, transform

TABLE_FROM_CAMERA = orbit(np.zeros(3), distance=1.0, azimuth=0.3, elevation=0.7)


def box_in_camera_frame(centre, height=0.06):
    """The corners (8, 3) of an upright box whose `centre` is in the table's frame."""
    corners = trimesh.creation.box((0.06, 0.06, height)).vertices + np.array(centre)
    return transform(invert(TABLE_FROM_CAMERA), corners)


def test_the_table_is_estimated_under_objects_of_any_height():
    boxes = [
        box_in_camera_frame((-0.2, 0, 0.025), height=0.05),
        box_in_camera_frame((0.2, 0.1, 0.1), height=0.2),
        box_in_camera_frame((0, -0.2, 0.05), height=0.1),
    ]
    assert table_under(boxes) == pytest.approx(TABLE_FROM_CAMERA[2])


def test_the_tables_error_follows_the_noise_in_the_labels(rng):
    def photos(height_noise):
        centres = rng.normal(0, (0.15, 0.15, height_noise), (40, 6, 3))
        return [[box_in_camera_frame(centre) for centre in photo_centres] for photo_centres in centres]

    assert table_error(photos(height_noise=0)) == pytest.approx(0, abs=1e-6)
    assert 0.004 < table_error(photos(height_noise=0.005)) < 0.012


def add_objects_on_the_table(scene, workcell, rng):
    """Labels three copies of the part as object 2 in every image. They are in the labels alone."""
    camera_from_base = invert(workcell.mount_from_camera)
    labels = read_json(scene / "scene_gt.json")
    for image_labels in labels.values():
        for position in ([0.2, -0.2], [0.5, 0.2], [0.2, 0.2]):
            camera_from_object = camera_from_base @ workcell.place_part(rng, np.array(position))
            rotation = camera_from_object[:3, :3].ravel().tolist()
            translation_mm = (camera_from_object[:3, 3] * 1000).tolist()
            image_labels.append({"obj_id": 2, "cam_R_m2c": rotation, "cam_t_m2c": translation_mm})
    write_json(scene / "scene_gt.json", labels)
    (scene / "scene_gt_info.json").unlink()


def test_replay_reaches_for_the_part_in_each_photo(run, workcell, sim2real, mistake, rng, tmp_path):
    scene = shutil.copytree(run / "stand_in/test/000000", tmp_path / "test/000000")
    models = shutil.copytree(run / "synthetic/models", tmp_path / "models")
    assert "2 other labelled objects" in mistake("evaluate", run / "policy.onnx", scene)

    assert read_camera(run / "stand_in/camera.json") == workcell.camera
    shutil.copy(models / "obj_000001.ply", models / "obj_000002.ply")
    add_objects_on_the_table(scene, workcell, rng)
    sim2real("evaluate", run / "policy.onnx", scene, "--json", tmp_path / "scores.json")

    scores = read_json(tmp_path / "scores.json")
    assert scores["photos"] == len(read_targets(scene))
    assert scores["lies_on_object"] is None
    assert scores["median_distance_m"] < 0.03
    assert scores["with_photos_shuffled"]["median_distance_m"] > 0.06
