"""Other projects' readers open the datasets that this one writes and converts."""

import json

import numpy as np
import pytest
import webdataset
from PIL import Image
from pycocotools.coco import COCO

from perception.formats.bop import find_scenes, read_scene_images, read_targets
from perception.formats.meshes import read_mesh
from perception.render.job import render_dataset

JPEG_DECODER_TOLERANCE = 2  # Grey levels between Pillow's decoding of a file and OpenCV's.


def largest_difference(image, other):
    return np.abs(np.array(image, int) - other).max()


def count_images(bop_folder):
    return sum(len(read_scene_images(scene)) for scene in find_scenes(bop_folder / "train"))


def test_webdataset_reads_the_shards(dataset):
    shards = sorted(str(path) for path in dataset.folder.glob("*.tar"))
    samples = webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8")
    for sample, frame in zip(samples, dataset, strict=True):
        assert largest_difference(sample["rgb.jpg"], frame.rgb) <= JPEG_DECODER_TOLERANCE
        assert len(sample["gt.json"]) == len(frame.instances)


def test_pycocotools_reads_the_coco_conversion(dataset, sim2real, tmp_path):
    sim2real("convert", dataset.folder, "--to", "coco", "--out", tmp_path)

    coco = COCO(tmp_path / "annotations.json")
    for image, frame in zip(coco.loadImgs(coco.getImgIds()), dataset, strict=True):
        rgb = Image.open(tmp_path / "images" / image["file_name"])
        assert largest_difference(rgb, frame.rgb) <= JPEG_DECODER_TOLERANCE

        visible_masks = [instance.visible for instance in frame.instances if instance.visible.any()]
        for annotation, mask in zip(coco.imgToAnns[image["id"]], visible_masks, strict=True):
            x, y, width, height = annotation["bbox"]
            assert np.array_equal(coco.annToMask(annotation), mask)
            assert annotation["area"] == mask.sum()
            assert mask[y : y + height, x : x + width].sum() == mask.sum()
            assert coco.cats[annotation["category_id"]]["name"] == "obj_000001"


def test_the_bop_conversion_holds_every_label(dataset, sim2real, tmp_path):
    sim2real("convert", dataset.folder, "--to", "bop", "--out", tmp_path)

    images = [(scene, image) for scene in find_scenes(tmp_path / "train") for image in read_scene_images(scene)]
    for (scene, image), frame in zip(images, dataset, strict=True):
        _, camera = image.read()
        assert camera == frame.camera

        camera_records = json.loads((scene / "scene_camera.json").read_text())
        depth_counts = np.array(Image.open(scene / f"depth/{image.image_id:06d}.png"))
        depth_mm = depth_counts * camera_records[str(image.image_id)]["depth_scale"]
        assert np.allclose(depth_mm, frame.depth * 1000)

        for target, instance in zip(read_targets(scene)[image.image_id], frame.instances, strict=True):
            assert np.allclose(target.camera_from_part, instance.camera_from_part)
            assert np.array_equal(Image.open(target.visible_mask), instance.visible * 255)
            assert np.array_equal(Image.open(scene / "mask" / target.visible_mask.name), instance.mask * 255)

    part = read_mesh(tmp_path / "models/obj_000001.ply").part
    assert part.diameter == pytest.approx(dataset.mesh.part.diameter)


def test_a_second_conversion_adds_only_what_the_dataset_has_gained(tiny_config, sim2real, tmp_path):
    data = tmp_path / "data"
    out = tmp_path / "bop"
    first_image = out / "train/000000/rgb/000000.jpg"

    render_dataset(tiny_config, 20, data, workers=1)
    sim2real("convert", data, "--to", "bop", "--out", out)
    assert count_images(out) == 20
    written_at = first_image.stat().st_mtime_ns

    render_dataset(tiny_config, 34, data, workers=1)
    sim2real("convert", data, "--to", "bop", "--out", out)
    assert count_images(out) == 34
    assert first_image.stat().st_mtime_ns == written_at


def test_a_folder_with_other_content_is_refused(dataset, sim2real, mistake, tmp_path):
    converted = tmp_path / "bop"
    sim2real("convert", dataset.folder, "--to", "bop", "--out", converted)

    assert "another conversion" in mistake("convert", dataset.folder, "--to", "coco", "--out", converted)
    assert "holds other files" in mistake("convert", dataset.folder, "--to", "bop", "--out", tmp_path)
