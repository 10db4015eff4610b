"""Other people's readers open what we write."""

import json

import numpy as np
import pytest
import webdataset
from PIL import Image
from pycocotools.coco import COCO

from perception.formats.bop import find_scenes, read_scene_images, read_targets
from perception.formats.meshes import read_mesh
from perception.render.job import render_dataset


def test_webdataset_reads_the_shards(dataset):
    shards = sorted(map(str, dataset.folder.glob("*.tar")))
    for sample, frame in zip(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"), dataset, strict=True):
        assert np.abs(sample["rgb.jpg"].astype(int) - frame.rgb).max() <= 2
        assert len(sample["gt.json"]) == len(frame.instances)


def test_pycocotools_reads_the_coco(dataset, sim2real, tmp_path):
    sim2real("convert", dataset.folder, "--to", "coco", "--out", tmp_path)
    coco = COCO(tmp_path / "annotations.json")
    for image, frame in zip(coco.loadImgs(coco.getImgIds()), dataset, strict=True):
        assert np.abs(np.array(Image.open(tmp_path / "images" / image["file_name"]), int) - frame.rgb).max() <= 2
        visible = [instance.visible for instance in frame.instances if instance.visible.any()]
        for label, mask in zip(coco.imgToAnns[image["id"]], visible, strict=True):
            x, y, width, height = label["bbox"]
            assert np.array_equal(coco.annToMask(label), mask)
            assert mask[y : y + height, x : x + width].sum() == label["area"] == mask.sum()
            assert coco.cats[label["category_id"]]["name"] == "obj_000001"


def test_bop_scenes_hold_every_label(dataset, sim2real, tmp_path):
    sim2real("convert", dataset.folder, "--to", "bop", "--out", tmp_path)
    images = [(scene, image) for scene in find_scenes(tmp_path / "train") for image in read_scene_images(scene)]
    for (scene, image), frame in zip(images, dataset, strict=True):
        assert image.read()[1] == frame.camera
        scale = json.loads((scene / "scene_camera.json").read_text())[str(image.image_id)]["depth_scale"]
        assert np.allclose(np.array(Image.open(scene / f"depth/{image.image_id:06d}.png")) * scale, frame.depth * 1000)
        for target, instance in zip(read_targets(scene)[image.image_id], frame.instances, strict=True):
            assert np.allclose(target.camera_from_part, instance.camera_from_part)
            assert np.array_equal(Image.open(target.visible_mask), instance.visible * 255)
            assert np.array_equal(Image.open(scene / "mask" / target.visible_mask.name), instance.mask * 255)
    assert read_mesh(tmp_path / "models/obj_000001.ply").part.diameter == pytest.approx(dataset.mesh.part.diameter)


def test_a_conversion_follows_a_growing_dataset_and_spares_other_folders(tiny_config, sim2real, mistake, tmp_path):
    data, out, written = tmp_path / "data", tmp_path / "bop", []
    for frames in (20, 34):
        render_dataset(tiny_config, frames, data, workers=1)
        sim2real("convert", data, "--to", "bop", "--out", out)
        assert sum(len(read_scene_images(scene)) for scene in find_scenes(out / "train")) == frames
        written.append((out / "train/000000/rgb/000000.jpg").stat().st_mtime_ns)
    assert written[0] == written[1]
    assert "another conversion" in mistake("convert", data, "--to", "coco", "--out", out)
    assert "holds other files" in mistake("convert", data, "--to", "bop", "--out", data)
