"""`predict`, `evaluate` and `fit` on frames that have depth, and `predict` with several cameras."""

import csv
import shutil

import numpy as np
import pytest

from perception.formats.bop import read_scene_images, read_targets, write_depth
from perception.formats.calibrations import Calibration, write_calibration
from perception.formats.cameras import write_camera
from perception.formats.files import read_json
from perception.formats.images import read_image, write_image
from perception.geometry.poses import invert, rigid, rotation_about_z, transform
from perception.geometry.raster import draw_depth
from perception.runtime import load_pose_estimator
from perception.training.config import make_fit_config
from perception.training.fit import fit

SCENE = "stand_in/test/000000"


def read_positions(path):
    rows = csv.DictReader(path.read_text().splitlines())
    return np.array([[float(row[axis]) for axis in "xyz"] for row in rows])


@pytest.fixture
def scene_with_depth(run, tmp_path):
    """Copies the demo's scene, and adds the part's depth times a factor."""

    def make(factor):
        scene = shutil.copytree(run / SCENE, tmp_path / f"scene_{factor}")
        part = load_pose_estimator(run / "encoder.onnx").part
        labels = read_targets(scene)
        for image in read_scene_images(scene):
            _, camera = image.read()
            (label,) = labels[image.image_id]
            depth = draw_depth(part, label.camera_from_part, camera)
            write_depth(scene / "depth" / f"{image.path.stem}.png", factor * depth)
        write_camera(scene / "camera.json", camera)
        return scene

    return make


def test_evaluate_uses_depth_unless_told_not_to(run, scene_with_depth, sim2real, tmp_path):
    def scores(scene, *flags):
        sim2real("evaluate", run / "encoder.onnx", scene, "--json", tmp_path / "scores.json", *flags)
        return read_json(tmp_path / "scores.json")

    scene = scene_with_depth(1)
    from_colour = scores(run / SCENE)
    with_depth = scores(scene)

    assert scores(scene, "--no-depth") == from_colour
    assert with_depth["fitted_to_depth"] == with_depth["found"]
    assert with_depth["median_translation_m"] < from_colour["median_translation_m"]


def test_predict_goes_on_without_depth_that_is_wrong_or_unreadable(run, scene_with_depth, sim2real, tmp_path):
    def predict(source):
        printed = sim2real("predict", run / "encoder.onnx", source, "--poses", tmp_path / "poses.csv")
        return printed, read_positions(tmp_path / "poses.csv")

    _, from_colour = predict(run / SCENE)
    printed, _ = predict(scene_with_depth(1) / "rgb")
    assert printed.count(", with depth") == len(from_colour)

    scene = scene_with_depth(10)
    printed, positions = predict(scene / "rgb")
    assert printed.count("without its depth, which disagrees") == len(from_colour)
    assert positions == pytest.approx(from_colour)

    for path in (scene / "depth").iterdir():
        write_image(path, np.zeros((8, 8, 3), np.uint8))
    printed, positions = predict(scene / "rgb")
    assert "depth," not in printed
    assert positions == pytest.approx(from_colour)


def test_fit_stores_the_scale_error_and_predict_corrects_it(run, scene_with_depth, sim2real, tmp_path):
    out = tmp_path / "encoder"
    values = {
        "trainer": {"default_root_dir": str(out), "max_steps": 1, "logger": False},
        "model": {"start_from": str(run / "encoder/best.ckpt"), "learning_rate": 1e-6, "head_learning_rate": 1e-6},
        "data": {"synthetic": str(run / "synthetic"), "real": str(scene_with_depth(1.1))},
    }
    fit(make_fit_config(values, "the test's config"))
    sim2real("export", out / "best.ckpt")

    estimator = load_pose_estimator(out / "encoder.onnx")
    assert estimator.distance_scale == pytest.approx(1.1, abs=0.025)
    assert estimator.settings.version == 2
    assert load_pose_estimator(run / "encoder.onnx").settings.version == 1

    def distances(*flags):
        sim2real("predict", out / "encoder.onnx", run / SCENE, "--poses", tmp_path / "poses.csv", *flags)
        return read_positions(tmp_path / "poses.csv")[:, 2]

    assert distances() / distances("--no-scale-correction") == pytest.approx(estimator.distance_scale, abs=0.01)


@pytest.fixture
def two_cameras(clear_scene, tmp_path):
    """A folder and a calibration for each of two cameras, and the part's true position for the first."""
    renderer, scene, base_from_part = clear_scene
    workcell = renderer.workcell
    base_from_camera = workcell.base_from_camera(workcell.home)
    # Turning the part one way is turning the camera the other way around it.
    centre = rigid(translation=transform(base_from_part, workcell.part.centre))
    quarter_turn = centre @ rigid(rotation_about_z(np.pi / 2)) @ invert(centre)
    for name, turn in (("left", np.eye(4)), ("right", quarter_turn)):
        frame = renderer.render(scene, turn @ base_from_part, workcell.home, np.random.default_rng(0))
        write_image(tmp_path / name / "moment.png", frame.rgb)
        write_calibration(tmp_path / f"{name}.json", Calibration(workcell.camera, invert(turn) @ base_from_camera))
    return (invert(base_from_camera) @ base_from_part)[:3, 3]


def test_predict_joins_the_views_of_several_cameras(run, two_cameras, sim2real, mistake, tmp_path):
    first = ["predict", run / "encoder.onnx", tmp_path / "left", "--camera", tmp_path / "left.json"]
    both = [*first, "--view", tmp_path / "right", tmp_path / "right.json"]

    def error(command):
        sim2real(*command, "--poses", tmp_path / "poses.csv", "--overlay", tmp_path / "overlays")
        return np.linalg.norm(read_positions(tmp_path / "poses.csv") - two_cameras)

    assert error(both) < error(first)

    write_image(tmp_path / "left/moment.png", np.zeros_like(read_image(tmp_path / "left/moment.png")))
    assert "not found (best confidence 0.0" in sim2real(*first)
    assert error(both) < 0.02

    (tmp_path / "right/moment.png").rename(tmp_path / "right/later.png")
    assert "has later.png" in mistake(*both)
    assert "first camera's pose" in mistake(*first[:3], *both[5:])
