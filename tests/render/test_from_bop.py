"""`render --from-bop`, which cuts training views from labelled scenes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from perception.formats.bop import Frame, Instance, write_scene
from perception.formats.dataset import Dataset
from perception.formats.meshes import write_models
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou

CAMERA = Camera(320, 240, 400.0, 390.0, 150.0, 125.0)


def occluded_frame(part, rng):
    """A white part on black, off the optical axis and behind a blue bar. Another object has a label too."""
    camera_from_part = rigid(random_rotation(rng), np.array([0.1, -0.05, 0.6]))
    mask = draw_depth(part, camera_from_part, CAMERA) > 0
    bar_columns = np.abs(np.arange(CAMERA.width) - 215) < 6
    rgb = np.zeros((*mask.shape, 3), np.uint8)
    rgb[mask] = 255
    rgb[:, bar_columns] = (0, 0, 255)
    instance = Instance(1, camera_from_part, mask, mask & ~bar_columns)
    other_object = replace(instance, object_id=7, camera_from_part=np.eye(4))
    return Frame(rgb, np.zeros(mask.shape), CAMERA, [other_object, instance])


@pytest.fixture
def scenes(mesh, rng, tmp_path):
    """A BOP split with two scenes of two frames."""
    folder = tmp_path / "train_pbr"
    for number in range(2):
        write_scene(
            folder / f"{number:06d}",
            [occluded_frame(mesh.part, rng) for _ in range(2)],
            [mesh.part, replace(mesh.part, object_id=7)],
        )
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "dataset"


@pytest.fixture
def command(mesh, out, tmp_path):
    return ["render", "--mesh", write_models(tmp_path / "models", mesh), "--n=13", "--set=shard_size=5", "--out", out]


def test_views_keep_true_labels_and_train(command, scenes, out, sim2real, tiny_network, tmp_path):
    assert "the 4 labels" in sim2real(*command, "--from-bop", scenes)
    frames = list(Dataset(out))
    assert len(frames) == 13
    overlaps = []
    for frame in frames:
        (instance,) = frame.instances
        overlaps.append(iou(instance.visible, frame.rgb[..., 0] > 100))
        assert (instance.mask & ~instance.visible).any()
        assert np.array_equal(frame.depth > 0, instance.visible)
    assert np.mean(overlaps) > 0.9

    data = [f"--data.synthetic={out}", "--data.real=null", "--data.batch_size=2"]
    sim2real("fit", *data, tiny_network, "--trainer.max_steps=2", "--trainer.default_root_dir", tmp_path / "fit")
    assert (tmp_path / "fit/best.ckpt").is_file()


def test_test_labels_other_parts_and_other_units_are_refused(command, scenes, out, mistake, tmp_path):
    test_split = shutil.copytree(scenes, tmp_path / "test_primesense")
    assert "for scoring" in mistake(*command, "--from-bop", test_split)
    assert "no visible object 3" in mistake(*command, "--from-bop", scenes, "--object-id", 3)
    assert "does not cover the masks" in mistake(*command, "--from-bop", scenes, "--units", "cm")
    (scenes / "000001/scene_gt.json").write_text(json.dumps({"0": [{"obj_id": 1}]}))
    assert "scene_gt.json lacks the key" in mistake(*command, "--from-bop", scenes)
    assert not out.exists()
