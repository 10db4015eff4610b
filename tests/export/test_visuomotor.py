"""A visuomotor encoder's ONNX file, and the commands that take it. The weights are untrained."""

import csv
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from perception.encoder.pose import NetworkConfig
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import UserError
from perception.evaluate.state_scores import _frame_labels, compare_states
from perception.export.checkpoint import export_checkpoint
from perception.formats.cameras import write_camera
from perception.formats.checkpoints import checkpoint_header, write_checkpoint
from perception.formats.configs import build
from perception.formats.dataset import Dataset
from perception.formats.files import read_json
from perception.formats.images import read_image, write_image
from perception.formats.visuomotor_spec import VisuomotorSpec, regressed_labels
from perception.formats.workcell_labels import WorkcellCamera, WorkcellInfo, keypoint_names, state_names
from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, transform
from perception.render.config import RenderConfig
from perception.robot.config import FurtherMount, WorkcellConfig
from perception.robot.envs.pixel_dataset import render_workcell_dataset
from perception.robot.tasks.reach import Reach
from perception.runtime import load_pose_estimator
from perception.runtime.visuomotor import OnnxVisuomotorEncoder

CAMERA = Camera.centred(64, 48, 60.0)


@pytest.fixture(scope="module")
def encoder():
    """Of a workcell with a camera above the table, and one on the wrist."""
    overhead = WorkcellCamera(CAMERA, None, rigid(np.diag([1.0, -1, -1]), np.array([0, 0, 1.0])))
    wrist = WorkcellCamera(CAMERA, "wrist", np.eye(4))
    region = np.array([[-0.2, -0.2], [0.2, 0.2]])
    workcell = WorkcellInfo([overhead, wrist], keypoint_names(True), state_names(True, False), 0.0, region)
    spec = VisuomotorSpec(64, 48, "rgb", workcell.keypoint_names, regressed_labels(workcell), workcell)
    torch.manual_seed(0)
    return VisuomotorEncoder(NetworkConfig("test_resnet", pretrained=False, width=16), spec).eval()


@pytest.fixture(scope="module")
def checkpoint(encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("visuomotor") / "best.ckpt"
    weights = {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}
    write_checkpoint(path, checkpoint_header("encoder") | {"encoder": encoder.blueprint(), "state_dict": weights})
    return path


@pytest.fixture(scope="module")
def model(checkpoint):
    return export_checkpoint(checkpoint)


@pytest.fixture(scope="module")
def images():
    """(8, 96, 128, 3): twice the encoder's size."""
    blocks = np.random.default_rng(0).integers(256, size=(8, 12, 16, 3), dtype=np.uint8)
    return blocks.repeat(8, axis=1).repeat(8, axis=2)


@pytest.fixture
def photos(images, tmp_path):
    for index, image in enumerate(images):
        write_image(tmp_path / f"photos/rgb/{index}.png", image)
        write_image(tmp_path / f"photos/masks/{index}.png", image[..., 0])
    return tmp_path / "photos"


def test_the_file_gives_the_checkpoints_encoding(encoder, model, images):
    with torch.no_grad():
        expected = encoder.encode(torch.from_numpy(images))
    features, state = onnxruntime.InferenceSession(model).run(None, {"images": images})
    np.testing.assert_allclose(features, expected.features, atol=1e-4)
    np.testing.assert_allclose(state, expected.state, atol=1e-4)

    exported = OnnxVisuomotorEncoder(model)
    encoded = exported.encode(images)
    assert exported.state_names == encoder.state_names
    np.testing.assert_allclose(encoded.keypoints, 2 * expected.keypoints.numpy() + 0.5, atol=1e-2)
    np.testing.assert_allclose(encoded.presence, expected.presence, atol=1e-4)
    with pytest.raises(UserError, match="uint8"):
        exported.encode(images / 255)


@pytest.mark.e2e
def test_another_cameras_file_has_its_calibration_and_frame(sim2real, encoder, checkpoint, images):
    sim2real("export", checkpoint, "--camera-index", 1)
    exported = OnnxVisuomotorEncoder(checkpoint.with_name("encoder.camera1.onnx"))
    assert exported.state_names[:3] == ["part_link_x", "part_link_y", "part_link_z"]
    with torch.no_grad():
        expected = encoder.encode(torch.from_numpy(images), camera_index=1).state
    np.testing.assert_allclose(exported.encode(images).state, expected, atol=1e-4)


def test_predict_writes_a_table_and_overlays_without_a_camera(sim2real, model, images, photos, tmp_path):
    printed = sim2real("predict", model, photos, "--csv", tmp_path / "state.csv", "--overlay", tmp_path / "drawn")
    assert "Warning" not in printed

    exported = OnnxVisuomotorEncoder(model)
    header, *rows = csv.reader((tmp_path / "state.csv").read_text().splitlines())
    assert header == ["file", *exported.state_names]
    assert [row[0] for row in rows] == [f"{index}.png" for index in range(8)]
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), exported.encode(images).state, atol=1e-5)
    legend = read_image(tmp_path / "drawn/0.png.jpg")[360:]
    assert legend.max() > 128


def test_predict_says_when_the_images_are_from_another_camera(sim2real, model, images, photos, tmp_path):
    write_camera(tmp_path / "same.json", CAMERA.scaled(2))
    write_camera(tmp_path / "wider.json", replace(CAMERA, fx=40.0, fy=40.0).scaled(2))
    write_image(tmp_path / "square.png", images[0, :, :96])
    assert "Warning" not in sim2real("predict", model, photos, "--camera", tmp_path / "same.json")
    assert sim2real("predict", model, photos, "--camera", tmp_path / "wider.json").count("is not the one") == 1
    assert "aspect ratio" in sim2real("predict", model, tmp_path / "square.png")


def test_evaluate_measures_the_distance_to_the_labels(sim2real, mistake, model, images, photos, tmp_path):
    assert "no labels.csv" in mistake("evaluate", model, photos)
    (photos / "labels.csv").write_text("file,angle\n0.png,1\n")
    assert "part_x" in mistake("evaluate", model, photos)

    positions = OnnxVisuomotorEncoder(model).encode(images).state[:, :3]
    rows = [f"{index}.png,{y + 0.04},{x - 0.03},{z}" for index, (x, y, z) in enumerate(positions.tolist())]
    (photos / "labels.csv").write_text("\n".join(["file,part_y,part_x,part_z", *reversed(rows)]))
    printed = sim2real("evaluate", model, photos, "--json", tmp_path / "scores.json")
    assert "mean 5.00 cm" in printed
    scores = read_json(tmp_path / "scores.json")
    assert scores["labels"]["part_x"]["mean_error"] == pytest.approx(0.03, abs=1e-4)
    assert "holds the labels" in mistake("predict", model, photos, "--csv", photos / "labels.csv")


@pytest.fixture(scope="module")
def two_camera_dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workcell")
    wrist = FurtherMount(link="body4", position=(0.06, 0.0, 0.0), looks_at=(0.0, 0.0, 0.3), up=(1.0, 0.0, 0.0))
    scene = {"pixels": {"width": 64}, "materials": {"texture_count": 4}}
    config = build(RenderConfig, {"appearances": 2, "scene": scene}, "the test")
    render_workcell_dataset(config, 40, folder, WorkcellConfig(more_mounts=[wrist]), Reach(), workers=1)
    return Dataset(folder)


def test_a_workcell_dataset_is_scored_on_the_files_own_camera(sim2real, model, two_camera_dataset, tmp_path):
    sim2real("evaluate", model, two_camera_dataset.folder, "--json", tmp_path / "scores.json")
    scores = read_json(tmp_path / "scores.json")
    frames = [frame for frame in map(two_camera_dataset.__getitem__, range(40)) if frame.workcell.camera_index == 0]
    assert scores["images"] == len(frames) == 20

    visible = [frame for frame in frames if frame.instances and frame.instances[0].visible.any()]
    estimates = OnnxVisuomotorEncoder(model).encode(np.stack([frame.rgb for frame in visible])).state
    truths = np.stack([frame.workcell.state for frame in visible])
    assert scores["position_errors_m"] == pytest.approx(np.linalg.norm((estimates - truths)[:, :3], axis=1), abs=1e-4)
    assert len(sim2real("predict", model, two_camera_dataset.folder).split("part_x")) == 21


def test_a_wrist_cameras_labels_are_in_its_links_frame(two_camera_dataset):
    workcell = two_camera_dataset.workcell
    checked = 0
    for frame in map(two_camera_dataset.__getitem__, range(40)):
        labels = _frame_labels(frame, workcell)
        if "part_link_x" in labels:
            link_from_part = workcell.cameras[1].mount_from_camera @ frame.instances[0].camera_from_part
            expected = transform(link_from_part, two_camera_dataset.mesh.part.centre[None])[0]
            assert [labels[f"part_link_{axis}"] for axis in "xyz"] == pytest.approx(expected, abs=1e-3)
            checked += 1
    assert checked


def test_unknown_labels_are_left_out_of_the_scores():
    truths = np.array([[3, 4, np.nan], [0, 1, np.nan], [9, np.nan, np.nan]])
    scores = compare_states(np.zeros((3, 3)), truths, ["part_x", "part_y", "jaw_gap"])
    assert scores["position_errors_m"] == [5, 1]
    assert scores["labels"]["part_x"] == {"count": 3, "mean_error": 4, "median_error": 3, "constant_error": 3}
    assert "jaw_gap" not in scores["labels"]
    assert compare_states(np.zeros((1, 1)), np.ones((1, 1)), ["angle"])["mean_position_error_m"] is None


def test_the_8_bit_file_stays_near_the_float_one(sim2real, model, images, photos, tmp_path):
    sim2real("export", model, "--int8", "--real", photos, "--out", tmp_path / "int8.onnx")
    expected = OnnxVisuomotorEncoder(model).encode(images).features
    actual = OnnxVisuomotorEncoder(tmp_path / "int8.onnx").encode(images).features
    assert 0 < np.median(np.abs(actual - expected)) < 0.01


def test_the_gap_is_the_same_from_the_file_and_the_checkpoint(sim2real, model, checkpoint, dataset, photos, tmp_path):
    gaps = []
    for features in (model, checkpoint):
        sim2real("gap", dataset.folder, photos, "--features", features, "--json", tmp_path / "gap.json")
        gaps.append(read_json(tmp_path / "gap.json"))
    assert gaps[0]["n_b"] == 8  # Without the masks.
    assert gaps[0]["frechet"] == pytest.approx(gaps[1]["frechet"], rel=1e-3)


def test_what_is_for_the_other_kind_is_refused(mistake, model, checkpoint, photos, run):
    assert "--plane is for a pose encoder" in mistake("predict", model, photos, "--plane", 0, 0, 1, -1)
    assert "--object-id is for a pose encoder" in mistake("evaluate", model, photos, "--object-id", 2)
    assert "2 camera(s)" in mistake("export", checkpoint, "--camera-index", 2)
    assert "pose encoder" in mistake("export", run / "encoder/best.ckpt", "--camera-index", 0)
    with pytest.raises(UserError, match="holds a visuomotor encoder"):
        load_pose_estimator(model)
    with pytest.raises(UserError, match="holds a pose encoder"):
        OnnxVisuomotorEncoder(run / "encoder.onnx")
