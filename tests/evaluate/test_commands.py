import csv
import json
import shutil

import cv2
import numpy as np
import pytest

from perception.formats.bop import read_targets
from perception.formats.images import read_image, write_image

SCENE = "stand_in/test/000000"


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_predict_writes_bop_results_that_are_near_the_labels(run, sim2real, tmp_path):
    sim2real("predict", run / "encoder.onnx", run / SCENE, "--csv", tmp_path / "r.csv", "--overlay", tmp_path / "o")
    results, labels = rows(tmp_path / "r.csv"), read_targets(run / SCENE)
    assert list(results[0]) == ["scene_id", "im_id", "obj_id", "score", "R", "t", "time"]
    misses = [
        np.array(row["t"].split(), float) - labels[int(row["im_id"])][0].camera_from_part[:3, 3] * 1000
        for row in results
    ]
    assert np.median(np.linalg.norm(misses, axis=1)) < 60
    assert len(list((tmp_path / "o").iterdir())) == len(labels)


def test_predict_takes_folders_images_and_videos(run, sim2real, tmp_path):
    photo = read_image(run / SCENE / "rgb/000000.jpg")
    for name in ("000042.png", "left.png"):
        write_image(tmp_path / "photos" / name, photo)
    video = cv2.VideoWriter(str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, photo.shape[1::-1])
    for _ in range(3):
        video.write(photo[..., ::-1].copy())
    video.release()
    options = ["--camera", run / "stand_in/camera.json", "--csv", tmp_path / "r.csv", "--min-confidence", 0]
    positions = []
    for source, ids in (("photos", [42, 43]), ("photos/000042.png", [42]), ("v.avi", [0, 1, 2])):
        sim2real("predict", run / "encoder.onnx", tmp_path / source, *options)
        assert [int(row["im_id"]) for row in rows(tmp_path / "r.csv")] == ids
        positions.append(np.array(rows(tmp_path / "r.csv")[0]["t"].split(), float))
    assert np.ptp(positions, axis=0).max() < 40


def test_a_doubtful_plane_moves_the_pose_less(run, sim2real, mistake, tmp_path):
    command = ["predict", run / "encoder.onnx", run / SCENE / "rgb/000000.jpg", "--csv", tmp_path / "r.csv"]
    command += ["--camera", run / "stand_in/camera.json", "--min-confidence", 0]

    def depth(*options):
        sim2real(*command, *options)
        return float(rows(tmp_path / "r.csv")[0]["t"].split()[2]) / 1000

    free = depth()
    wall = ["--plane", 0, 0, -1, 1.12 * free]
    exact, doubted = depth(*wall), depth(*wall, "--plane-error", 0.5)
    assert abs(exact - free) > 0.005
    assert abs(doubted - free) < abs(exact - free) / 3
    assert "needs --plane" in mistake(*command, "--plane-error", 0.01)
    assert "in metres" in mistake(*command, *wall, "--plane-error", 10)


def test_predicts_mistakes_lose_nothing(run, mistake, tmp_path):
    model, photos = run / "encoder.onnx", tmp_path / "photos"
    write_image(photos / "a.jpg", np.zeros((10, 20, 3), np.uint8))
    (tmp_path / "r.csv").write_text("earlier")
    assert "--camera" in mistake("predict", model, photos)
    camera = ["--camera", run / "stand_in/camera.json"]
    assert "a.jpg is 20x10" in mistake("predict", model, photos, *camera, "--csv", tmp_path / "r.csv")
    assert (tmp_path / "r.csv").read_text() == "earlier"
    assert "among the input images" in mistake("predict", model, photos, *camera, "--overlay", photos)
    assert "among the input images" in mistake("evaluate", model, run / SCENE, "--overlay", run / SCENE / "rgb")
    assert "holds the policy" in mistake("predict", run / "policy.onnx", photos, *camera)


def test_evaluate_scores_fall_when_the_labels_are_moved(run, sim2real, mistake, tmp_path):
    def scores(scene):
        sim2real("evaluate", run / "encoder.onnx", scene, "--json", tmp_path / "s.json")
        return json.loads((tmp_path / "s.json").read_text())

    right = scores(run / "stand_in/test")
    assert right["mspd_recall"] > 40
    assert (right["mask_kind"], right["mask_iou"] > 0.4) == ("visible", True)
    moved = shutil.copytree(run / SCENE, tmp_path / "moved")
    labels = json.loads((moved / "scene_gt.json").read_text())
    for (label,) in labels.values():
        label["cam_t_m2c"][0] += 200
    (moved / "scene_gt.json").write_text(json.dumps(labels))
    assert scores(moved)["mspd_recall"] == 0
    assert "shows objects [1]" in mistake("evaluate", run / "encoder.onnx", moved, "--object-id", 5)


def test_a_scene_that_numbers_the_part_otherwise_is_noticed(run, sim2real, tmp_path):
    scene = shutil.copytree(run / SCENE, tmp_path / "scene", ignore=shutil.ignore_patterns("mask*", "*_info.json"))
    labels = json.loads((scene / "scene_gt.json").read_text())
    for listed in labels.values():
        listed.append(listed[0] | {"cam_t_m2c": np.add(listed[0]["cam_t_m2c"], (200, 0, 0)).tolist()})
        listed[0]["obj_id"] = 8
    (scene / "scene_gt.json").write_text(json.dumps(labels))
    assert "use --object-id 8" in sim2real("evaluate", run / "encoder.onnx", scene)
    assert "Warning" not in sim2real("evaluate", run / "encoder.onnx", scene, "--object-id", 8)


def test_a_policy_is_scored_on_its_task(run, sim2real, mistake, tmp_path):
    sim2real("evaluate", run / "policy.onnx", "reach", "--episodes", 2, "--overlay", tmp_path, "--json", tmp_path / "s")
    assert json.loads((tmp_path / "s").read_text())["episodes"] == len(list(tmp_path.glob("*.jpg"))) == 2
    assert cv2.VideoCapture(str(tmp_path / "episodes.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 2 * 24
    assert (tmp_path / "sweep.png").is_file()
    assert "policy for reach" in mistake("evaluate", run / "policy.onnx", "lift")


@pytest.mark.real
def test_the_desk_scene_reads_as_rigid_poses_in_metres(shared):
    labels = [label for listed in read_targets(shared / "real/desk/test/000002").values() for label in listed]
    poses = np.array([label.camera_from_part for label in labels])
    assert np.linalg.det(poses) == pytest.approx(1)
    assert 0.3 < poses[:, 2, 3].min() < poses[:, 2, 3].max() < 1.6
