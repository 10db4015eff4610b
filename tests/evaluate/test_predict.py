import csv

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy.spatial.transform import Rotation

from perception.formats.bop import read_targets
from perception.formats.files import read_json
from perception.formats.images import read_image, write_image

SCENE = "stand_in/test/000000"
CAMERA = "stand_in/camera.json"


def read_results(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def translation_mm(result):
    return np.array(result["t"].split(), float)


def write_still_video(path, rgb, frame_count):
    height, width = rgb.shape[:2]
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 5, (width, height))
    for _ in range(frame_count):
        video.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    video.release()


def test_it_writes_bop_results_that_are_near_the_labels(run, sim2real, tmp_path):
    results_file = tmp_path / "results.csv"
    overlays = tmp_path / "overlays"

    sim2real("predict", run / "encoder.onnx", run / SCENE, "--csv", results_file, "--overlay", overlays)

    results = read_results(results_file)
    labels = read_targets(run / SCENE)
    assert list(results[0]) == ["scene_id", "im_id", "obj_id", "score", "R", "t", "time"]
    assert len(results) == len(labels)
    errors_mm = []
    for result in results:
        (label,) = labels[int(result["im_id"])]
        errors_mm.append(np.linalg.norm(translation_mm(result) - label.camera_from_part[:3, 3] * 1000))
    assert np.median(errors_mm) < 10
    assert len(list(overlays.iterdir())) == len(labels)


def test_it_takes_folders_images_and_videos(run, sim2real, tmp_path):
    photo = read_image(run / SCENE / "rgb/000000.jpg")
    write_image(tmp_path / "photos/000042.png", photo)
    write_image(tmp_path / "photos/left.png", photo)
    write_still_video(tmp_path / "video.avi", photo, 3)
    results_file = tmp_path / "results.csv"
    options = ["--camera", run / CAMERA, "--csv", results_file, "--min-confidence", 0]
    image_ids_by_source = {"photos": [42, 43], "photos/000042.png": [42], "video.avi": [0, 1, 2]}

    translations_mm = []
    for source, image_ids in image_ids_by_source.items():
        sim2real("predict", run / "encoder.onnx", tmp_path / source, *options)
        results = read_results(results_file)
        assert [int(result["im_id"]) for result in results] == image_ids
        translations_mm.append(translation_mm(results[0]))
    assert np.ptp(translations_mm, axis=0).max() < 10


def test_the_table_has_the_same_poses_in_metres_and_quaternions_with_their_times(run, sim2real, mistake, tmp_path):
    photo = read_image(run / SCENE / "rgb/000000.jpg")
    for name in ("1305031102.175304.png", "1403636579763555584.png", "left, near.png"):
        write_image(tmp_path / "photos" / name, photo)
    write_still_video(tmp_path / "video.avi", photo, 3)
    results_file = tmp_path / "results.csv"
    table = tmp_path / "poses.csv"
    options = ["--camera", run / CAMERA, "--csv", results_file, "--min-confidence", 0, "--poses"]
    times_by_source = {
        "video.avi": ["0.000000000", "0.200000000", "0.400000000"],
        "photos": ["1305031102.175304000", "1403636579.763555584", ""],
    }

    for source, times in times_by_source.items():
        sim2real("predict", run / "encoder.onnx", tmp_path / source, *options, table)
        rows = read_results(table)
        assert [row["time"] for row in rows] == times
        for row, result in zip(rows, read_results(results_file), strict=True):
            rotation = Rotation.from_quat([float(row[key]) for key in ("qx", "qy", "qz", "qw")])
            assert rotation.as_matrix().ravel() == pytest.approx(np.array(result["R"].split(), float), abs=1e-6)
            assert [float(row[axis]) for axis in "xyz"] == pytest.approx(translation_mm(result) / 1000, abs=1e-6)
            assert (row["object_id"], row["confidence"]) == (result["obj_id"], result["score"])
    assert rows[-1]["file"] == "left, near.png"
    assert "Give two files" in mistake("predict", run / "encoder.onnx", tmp_path / "photos", *options, results_file)


def test_an_uncertain_plane_moves_the_pose_less_than_an_exact_one(run, sim2real, mistake, tmp_path):
    results_file = tmp_path / "results.csv"
    command = ["predict", run / "encoder.onnx", run / SCENE / "rgb/000000.jpg", "--csv", results_file]
    command += ["--camera", run / CAMERA, "--min-confidence", 0]

    def estimated_depth(*options):
        sim2real(*command, *options)
        return translation_mm(read_results(results_file)[0])[2] / 1000

    unconstrained = estimated_depth()
    plane_behind_the_part = ["--plane", 0, 0, -1, 1.12 * unconstrained]
    exact_shift = abs(estimated_depth(*plane_behind_the_part) - unconstrained)
    uncertain_shift = abs(estimated_depth(*plane_behind_the_part, "--plane-error", 0.5) - unconstrained)
    assert exact_shift > 0.005
    assert uncertain_shift < exact_shift / 3

    assert "needs --plane" in mistake(*command, "--plane-error", 0.01)
    assert "in metres" in mistake(*command, *plane_behind_the_part, "--plane-error", 10)


def test_mistakes_are_refused_and_overwrite_nothing(run, mistake, tmp_path):
    encoder = run / "encoder.onnx"
    photos = tmp_path / "photos"
    write_image(photos / "a.jpg", np.zeros((10, 20, 3), np.uint8))
    results_file = tmp_path / "results.csv"
    results_file.write_text("earlier")
    camera = ["--camera", run / CAMERA]

    assert "--camera" in mistake("predict", encoder, photos)
    assert "a.jpg is 20x10" in mistake("predict", encoder, photos, *camera, "--csv", results_file)
    assert results_file.read_text() == "earlier"
    assert "among the input images" in mistake("predict", encoder, photos, *camera, "--overlay", photos)
    assert "holds the policy" in mistake("predict", run / "policy.onnx", photos, *camera)


def test_pycocotools_reads_the_coco_results_and_finds_them_on_the_labels(run, sim2real, tmp_path):
    sim2real("predict", run / "encoder.onnx", run / SCENE, "--coco", tmp_path / "coco.json")

    results = read_json(tmp_path / "coco.json")
    labels = read_targets(run / SCENE)
    infos = read_json(run / SCENE / "scene_gt_info.json")
    assert len(results) == len(labels)
    for result in results:
        (label,) = labels[result["image_id"]]
        (info,) = infos[str(result["image_id"])]
        runs = coco_mask.frPyObjects(result["segmentation"], *result["segmentation"]["size"])
        true_runs = coco_mask.encode(np.asfortranarray(read_image(label.visible_mask)[..., 0] > 0))
        assert result["category_id"] == label.object_id
        assert coco_mask.iou([runs], [true_runs], [0]) > 0.5
        assert coco_mask.iou([result["bbox"]], [info["bbox_obj"]], [0]) > 0.7


def test_files_with_one_number_in_two_folders_get_two_image_ids(run, sim2real, tmp_path):
    rgb = read_image(run / SCENE / "rgb/000000.jpg")
    for name in ("left/1.png", "right/1.png"):
        write_image(tmp_path / "photos" / name, rgb)

    sim2real(
        "predict", run / "encoder.onnx", tmp_path / "photos", "--camera", run / CAMERA, "--csv", tmp_path / "a.csv"
    )

    assert [result["im_id"] for result in read_results(tmp_path / "a.csv")] == ["1", "2"]


def test_not_found_names_the_best_confidence_and_the_threshold(run, sim2real):
    command = ["predict", run / "encoder.onnx", run / SCENE / "rgb/000000.jpg", "--camera", run / CAMERA]
    confidence = sim2real(*command).split()[-1]
    assert f"best confidence {confidence}, and --min-confidence is 0.99" in sim2real(*command, "--min-confidence", 0.99)
