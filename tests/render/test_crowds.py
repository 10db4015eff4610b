"""Several parts, piles, the robot and whole frames, in both back ends."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh

from perception.formats.bop import find_scene, read_scene_images
from perception.formats.cameras import write_camera
from perception.formats.dataset import Dataset
from perception.formats.meshes import write_models
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou

ARM = Path(__file__).parents[2] / "perception/robot/arm.xml"
LENS = Camera(100, 76, 80.0, 82.0, 51.2, 36.1, (-0.25, 0.06, 0.004, -0.003, 0.0))


@pytest.fixture
def render(mesh, sim2real, tmp_path):
    trimesh.creation.icosphere(2, 30).export(tmp_path / "ball.stl")
    write_camera(tmp_path / "camera.json", LENS)
    scene = "scene={view: {size: 64, distance: [2, 3], elevation_deg: [50, 80]}, materials: {texture_count: 2}}"
    command = ["render", "--mesh", write_models(tmp_path / "models", mesh), tmp_path / "ball.stl", "--set", scene]
    command += ["--set=scene={part: {instances: [3, 5], absent_prob: 0}, bin: {share: 0.5}}", "--symmetry=none"]

    def call(out, *more):
        sim2real(*command, "--workers", 1, "--out", tmp_path / out, *more)
        return Dataset(tmp_path / out)

    return call


def test_each_instance_has_its_own_true_labels(render, sim2real, tmp_path):
    dataset = render("data", "--n", 16, "--set=scene.bin={width: [1.3, 1.6], views: 2}")
    parts, hidden_by_another = {mesh.part.object_id: mesh.part for mesh in dataset.meshes}, 0
    assert {instance.object_id for frame in dataset for instance in frame.instances} == set(parts) == {1, 2}
    for frame in dataset:
        owners = sum(instance.visible.astype(int) for instance in frame.instances)
        assert owners.max() <= 1
        for instance in frame.instances:
            depth = draw_depth(parts[instance.object_id], instance.camera_from_part, frame.camera)
            assert (instance.mask ^ (depth > 0)).sum() <= 2
            assert (np.abs(depth - frame.depth)[instance.visible] > 1e-3).sum() <= 2
            hidden_by_another += (instance.mask & ~instance.visible & (owners > 0)).sum()
    assert hidden_by_another > 200
    sim2real("convert", dataset.folder, "--to", "coco", "--out", tmp_path / "coco")
    assert [it["id"] for it in json.loads((tmp_path / "coco/annotations.json").read_text())["categories"]] == [1, 2]


def test_whole_frames_are_seen_through_the_lens(render, sim2real, tmp_path):
    """Pixels of the ball, cast back through the lens with their depth, lie on it."""
    dataset = render("data", "--n", 8, "--camera", tmp_path / "camera.json")

    def errors(camera):
        for frame in dataset:
            points = camera.rays(pixel_centres(frame.depth.shape)) * frame.depth[..., None]
            for ball in (instance for instance in frame.instances if instance.object_id == 2):
                yield from np.abs(
                    np.linalg.norm(transform(invert(ball.camera_from_part), points[ball.visible]), axis=1) - 0.03
                )

    assert dataset[0].camera == LENS
    assert max(errors(LENS)) < 0.001 < 0.005 < max(errors(replace(LENS, distortion=(0,) * 5)))
    pixels = pixel_centres((LENS.height, LENS.width))
    assert np.abs(LENS.project(LENS.rays(pixels)) - pixels).max() < 0.01
    sim2real("convert", dataset.folder, "--to", "bop", "--out", tmp_path / "bop")
    assert read_scene_images(find_scene(tmp_path / "bop/train"))[0].read()[1] == LENS


def test_the_robot_hides_parts_and_has_no_label(render):
    to_stored, busy = (
        render("plain", "--n", 12),
        render("busy", "--n", 12, "--robot", ARM, "--set=scene.robot={share: 1, offset: [0, 0.3]}"),
    )
    pairs = list(zip(to_stored, busy, strict=True))
    assert all(len(one.instances) == len(other.instances) for one, other in pairs)
    assert all((other.depth <= one.depth + 1e-3)[one.depth > 0].all() for one, other in pairs)
    assert sum((other.depth < one.depth - 1e-3).any() for one, other in pairs) >= 6
    assert any((one.instances[0].visible > other.instances[0].visible).any() for one, other in pairs)
    with pytest.raises(SystemExit):
        render("plain", "--n", 13, "--robot", ARM)


def test_replicator_labels_them_as_warp_does(render, stand_in, tmp_path):
    more = ["--n", 4, "--camera", tmp_path / "camera.json", "--robot", ARM, "--set=scene.robot.share=1"]
    warp, replicator = render("warp", *more, "--backend=warp"), render("rtx", *more, "--isaac-python", stand_in.python)
    assert len(stand_in.events("start")) == 1
    overlaps = []
    for ours, warps in zip(replicator, warp, strict=True):
        large = [[it for it in frame.instances if it.mask.sum() > 60] for frame in (ours, warps)]
        for one, other in zip(*large, strict=True):
            assert (one.object_id, one.camera_from_part.tolist()) == (other.object_id, other.camera_from_part.tolist())
            overlaps += [iou(one.mask, other.mask), 1 - (one.visible ^ other.visible).sum() / other.mask.sum()]
    assert len(overlaps) > 8
    assert np.mean(overlaps) > 0.94
