"""Several parts and depth, from whole rendered frames through to `predict`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from perception.encoder.targets import dense_targets
from perception.evaluate.features import open_pose_estimator
from perception.formats.bop import Frame, write_scene
from perception.formats.cameras import write_camera
from perception.formats.configs import load_config
from perception.formats.dataset import Dataset
from perception.formats.meshes import write_models
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import transform
from perception.render.config import RenderConfig
from perception.render.held_out_camera import stereo_depth
from perception.render.job import render_dataset
from perception.runtime import load_pose_estimator
from perception.scene.config import ViewRanges
from perception.scene.framing import small_view

CONFIGS = Path(__file__).parents[2] / "configs"
CAMERA = Camera(112, 96, 130.0, 130.0, 54.0, 49.0, (-0.1, 0, 0, 0, 0))
NETWORK = "{backbone: test_resnet, pretrained: false, width: 32, points: 64}"
pytestmark = pytest.mark.xdist_group("piles")


@pytest.fixture(scope="module")
def piles(mesh, tmp_path_factory):
    """A folder with a dataset of two kinds of part in a bin, and three frames as a labelled scene and as photos."""
    folder = tmp_path_factory.mktemp("piles")
    trimesh.creation.box((90, 50, 30)).export(folder / "block.stl")
    write_camera(folder / "camera.json", CAMERA)
    files = {
        "mesh": write_models(folder, mesh),
        "more_meshes": [folder / "block.stl"],
        "camera": folder / "camera.json",
    }
    small = "scene={view: {size: 48, distance: [3, 4]}, part: {instances: [3, 4]}, materials: {texture_count: 2}}"
    config = load_config(RenderConfig, CONFIGS / "piles.yaml", [small, "symmetry=none"], files)
    render_dataset(config, 24, folder / "data", workers=1)

    dataset = Dataset(folder / "data")
    rng = np.random.default_rng(0)
    frames = [replace(dataset[index], depth=stereo_depth(dataset[index], rng)) for index in range(3)]
    write_scene(folder / "scene", frames, dataset.parts, with_depth=True)
    for name in ("rgb", "depth"):
        shutil.copytree(folder / "scene" / name, folder / "real" / name)
    shutil.copy(folder / "camera.json", folder / "real")
    return folder


def test_each_feature_map_pixel_is_labelled_with_its_own_instance(piles, rng):
    dataset = Dataset(piles / "data")
    pixels = pixel_centres((12, 12), 4)
    labelled_ids = set()
    for index in range(8):
        frame = small_view(dataset[index], dataset.parts, ViewRanges(48), rng)
        visible = sum((instance.visible for instance in frame.instances), np.zeros((48, 48), np.float32))
        targets = dense_targets(frame, dataset.parts, np.eye(2, 3), visible)
        for instance in frame.instances:
            on_instance = targets["on_part"] & instance.visible[2::4, 2::4]
            part_index = instance.object_id - 1
            part = dataset.parts[part_index]
            atlas_offset = (3 * part_index, 0, 0)
            points = (targets["surface"][on_instance] - atlas_offset) * part.diameter + part.centre
            projected = frame.camera.project(transform(instance.camera_from_part, points))
            assert projected == pytest.approx(pixels[on_instance], abs=0.01)
            assert (np.abs(points - part.centre) < np.ptp(part.vertices, axis=0) / 2 + 0.03).all()
            if on_instance.any():
                labelled_ids.add(instance.object_id)
    assert labelled_ids == {1, 2}


def test_unlabelled_views_are_aimed_at_the_pile_and_not_the_floor(mesh, rng):
    floor = np.linspace(1.0, 1.3, 320, dtype=np.float32)
    depth = floor[None].repeat(240, axis=0)
    depth[40:130, 180:270] -= rng.uniform(0, 0.08, (90, 90))
    photo = Frame(np.zeros((240, 320, 3), np.uint8), depth, Camera.centred(320, 240, 300.0), [])
    views = [small_view(photo, [mesh.part], ViewRanges(48, crop_prob=1), rng) for _ in range(30)]
    shows_pile = [np.abs(np.diff(view.depth, axis=0)).mean() > 0.003 for view in views]
    assert np.mean(shows_pile) > 0.8


@pytest.mark.e2e
@pytest.mark.parametrize(("inputs", "photos"), [("depth", "real/depth"), ("rgbd", "real")])
def test_depth_is_carried_from_the_photos_to_predict(inputs, photos, piles, sim2real, mistake, tmp_path):
    camera = f"--camera={piles / 'camera.json'}"
    model = tmp_path / "encoder.onnx"
    sim2real(
        "fit",
        f"--config={CONFIGS / 'bin_picking.yaml'}",
        f"--data.synthetic={piles / 'data'}",
        f"--data.real={piles / photos}",
        f"--data.camera={piles / 'camera.json'}",
        f"--data.inputs={inputs}",
        "--data.batch_size=8",
        "--data.real_batch_size=2",
        f"--model.network={NETWORK}",
        "--trainer.max_steps=120",
        f"--trainer.default_root_dir={tmp_path}",
    )
    sim2real("export", tmp_path / "best.ckpt")
    assert load_pose_estimator(model, 2).part.object_id == 2
    assert open_pose_estimator(tmp_path / "best.ckpt").parts[1].object_id == 2

    outputs = ["--masks", tmp_path / "masks", "--overlay", tmp_path / "drawn"]
    sim2real("predict", model, piles / photos, camera, "--min-confidence=0", *outputs)
    masks = [np.array(Image.open(path)) for path in (tmp_path / "masks").rglob("*.png")]
    assert len(masks) == 3
    assert any(mask.any() for mask in masks)
    assert len(list((tmp_path / "drawn").rglob("*.jpg"))) == 3

    sim2real("evaluate", model, piles / "scene", "--min-confidence=0", "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["foreground_iou"] > 0.15  # Marking it all gives 0.07.
    photos_without_depth = shutil.copytree(piles / "real/rgb", tmp_path / "a/b")
    assert "depth" in mistake("predict", model, photos_without_depth, camera)


@pytest.mark.e2e
def test_a_run_takes_depth_photos(piles, sim2real, mistake, tmp_path):
    command = [
        "run",
        f"--mesh={piles / 'obj_000001.ply'}",
        f"--real={piles / 'real'}",
        f"--camera={piles / 'camera.json'}",
        f"--out={tmp_path}",
        "--set=counts={frames: 24, steps: 3, photos: 3, policy_iterations: 1, episodes: 2}",
        "--set=render.scene={view: {size: 48}, materials: {texture_count: 2}}",
        f"--set=fit.model.network={NETWORK}",
        "--set=fit.data.inputs=rgbd",
    ]
    assert "--task none" in mistake(*command)
    sim2real(*command, "--task=none")
    assert load_pose_estimator(tmp_path / "encoder.onnx").input_spec.inputs == "rgbd"
    assert (tmp_path / "report.html").is_file()


@pytest.mark.e2e
def test_a_run_adapts_to_several_parts_and_copies(piles, sim2real, tmp_path):
    printed = sim2real(
        "run",
        "--mesh",
        piles / "data/models/obj_000001.ply",
        piles / "block.stl",
        "--instances=3",
        f"--real={piles / 'real/rgb'}",
        f"--camera={piles / 'camera.json'}",
        "--task=none",
        "--set=counts={frames: 16, steps: 6, photos: 3, policy_iterations: 1, episodes: 2}",
        "--set=render.scene={view: {size: 48}, materials: {texture_count: 2}}",
        f"--set=fit.model.network={NETWORK}",
        "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: [0.5]}}",
        f"--out={tmp_path}",
    )
    assert "instances detected in 3 photos" in printed
    assert "Label-free score" in printed
    estimator = load_pose_estimator(tmp_path / "encoder.onnx")
    assert estimator.input_spec.crowded
    assert len(estimator.parts) == 2
