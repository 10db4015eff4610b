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


@pytest.fixture
def command(mesh, rng, tmp_path):
    """Two scenes of a white part on black, off the optical axis, and behind a blue bar."""
    camera = Camera(320, 240, 400.0, 390.0, 150.0, 125.0)

    def frame():
        pose = rigid(random_rotation(rng), np.array([0.1, -0.05, 0.6]))
        mask, bar = draw_depth(mesh.part, pose, camera) > 0, np.abs(np.arange(320) - 215) < 6
        rgb = np.where(bar[:, None], (0, 0, 255), mask[..., None] * 255).astype(np.uint8)
        instance = Instance(1, pose, mask, mask & ~bar)
        return Frame(rgb, mask * 0.0, camera, [replace(instance, object_id=7, camera_from_part=np.eye(4)), instance])

    for number in range(2):
        write_scene(tmp_path / f"train_pbr/{number:06d}", [frame(), frame()])
    return ["render", "--mesh", write_models(tmp_path / "models", mesh), "--n", 13, "--set", "shard_size=5"]


def test_views_cut_from_bop_scenes_keep_true_labels_and_train(command, sim2real, tmp_path):
    assert "the 4 labels" in sim2real(*command, "--from-bop", tmp_path / "train_pbr", "--out", tmp_path / "d")
    frames = list(Dataset(tmp_path / "d"))
    assert len(frames) == 13
    assert np.mean([iou(it.instances[0].visible, it.rgb[..., 0] > 100) for it in frames]) > 0.9
    assert all((it.instances[0].mask > it.instances[0].visible).any() for it in frames)
    assert all(np.array_equal(it.depth > 0, it.instances[0].visible) for it in frames)
    fit = ["--data.synthetic", tmp_path / "d", "--data.real=null", "--data.batch_size=2", "--trainer.max_steps=2"]
    sim2real("fit", *fit, "--trainer.default_root_dir", tmp_path / "fit")
    assert (tmp_path / "fit/best.ckpt").is_file()


def test_test_labels_other_parts_and_other_units_are_refused(command, mistake, tmp_path):
    command += ["--out", tmp_path / "d", "--from-bop"]
    assert "for scoring" in mistake(*command, shutil.copytree(tmp_path / "train_pbr", tmp_path / "test_primesense"))
    assert "no visible object 3" in mistake(*command, tmp_path / "train_pbr", "--object-id", 3)
    assert "does not cover the masks" in mistake(*command, tmp_path / "train_pbr", "--units", "cm")
    (tmp_path / "train_pbr/000001/scene_gt.json").write_text(json.dumps({"0": [{"obj_id": 1}]}))
    assert "scene_gt.json lacks the key" in mistake(*command, tmp_path / "train_pbr")
    assert not (tmp_path / "d").exists()
