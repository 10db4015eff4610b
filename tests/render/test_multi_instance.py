"""Several parts, piles, the robot and full frames, in both back ends."""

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
from perception.geometry.camera import NO_DISTORTION, Camera, pixel_centres
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou

ARM = Path(__file__).parents[2] / "perception/robot/model/arm.xml"
DISTORTED_CAMERA = Camera(100, 76, 80.0, 82.0, 51.2, 36.1, (-0.25, 0.06, 0.004, -0.003, 0.0))
BALL_ID = 2
BALL_RADIUS = 0.03  # Metres.


@pytest.fixture
def camera_file(tmp_path):
    write_camera(tmp_path / "camera.json", DISTORTED_CAMERA)
    return tmp_path / "camera.json"


@pytest.fixture
def render(mesh, sim2real, tmp_path):
    """Renders scenes with three to five copies of the built-in part and a ball, of which half are piles."""
    part_file = write_models(tmp_path / "models", mesh)
    ball_file = tmp_path / "ball.stl"
    trimesh.creation.icosphere(2, BALL_RADIUS * 1000).export(ball_file)
    settings = [
        "--symmetry=none",
        "--workers=1",
        "--set=scene.view={size: 64, distance: [2, 3], elevation_deg: [50, 80]}",
        "--set=scene.materials.texture_count=2",
        "--set=scene.part={instances: [3, 5], absent_prob: 0}",
        "--set=scene.bin.prob=0.5",
    ]

    def render_into(folder_name, *arguments):
        sim2real("render", "--mesh", part_file, ball_file, *settings, "--out", tmp_path / folder_name, *arguments)
        return Dataset(tmp_path / folder_name)

    return render_into


def test_each_instance_has_its_own_true_labels(render, sim2real, tmp_path):
    dataset = render("data", "--n", 16, "--set=scene.bin={width: [1.3, 1.6], views: 2}")
    parts = {mesh.part.object_id: mesh.part for mesh in dataset.meshes}
    labelled_ids = {instance.object_id for frame in dataset for instance in frame.instances}
    assert labelled_ids == set(parts) == {1, BALL_ID}

    pixels_behind_other_parts = 0
    for frame in dataset:
        instances_at_pixel = sum(instance.visible.astype(int) for instance in frame.instances)
        assert instances_at_pixel.max() <= 1
        for instance in frame.instances:
            true_depth = draw_depth(parts[instance.object_id], instance.camera_from_part, frame.camera)
            depth_errors = np.abs(true_depth - frame.depth)[instance.visible]
            assert (instance.mask ^ (true_depth > 0)).sum() <= 2
            assert (depth_errors > 1e-3).sum() <= 2
            pixels_behind_other_parts += (instance.mask & ~instance.visible & (instances_at_pixel > 0)).sum()
    assert pixels_behind_other_parts > 200

    sim2real("convert", dataset.folder, "--to", "coco", "--out", tmp_path / "coco")
    categories = json.loads((tmp_path / "coco/annotations.json").read_text())["categories"]
    assert [category["id"] for category in categories] == [1, BALL_ID]


def max_distance_from_ball(dataset, camera):
    """Unprojects the balls' pixels through `camera`, and returns how far the worst is from its ball's surface."""
    distances = []
    for frame in dataset:
        points = camera.rays(pixel_centres(frame.depth.shape)) * frame.depth[..., None]
        for instance in frame.instances:
            if instance.object_id == BALL_ID:
                points_in_ball = transform(invert(instance.camera_from_part), points[instance.visible])
                distances.extend(np.abs(np.linalg.norm(points_in_ball, axis=1) - BALL_RADIUS))
    return max(distances)


def test_full_frames_have_the_cameras_distortion(render, camera_file, sim2real, tmp_path):
    dataset = render("data", "--n", 8, "--camera", camera_file)
    assert dataset[0].camera == DISTORTED_CAMERA
    assert max_distance_from_ball(dataset, DISTORTED_CAMERA) < 0.001
    assert max_distance_from_ball(dataset, replace(DISTORTED_CAMERA, distortion=NO_DISTORTION)) > 0.005

    pixels = pixel_centres((DISTORTED_CAMERA.height, DISTORTED_CAMERA.width))
    assert np.abs(DISTORTED_CAMERA.project(DISTORTED_CAMERA.rays(pixels)) - pixels).max() < 0.01

    sim2real("convert", dataset.folder, "--to", "bop", "--out", tmp_path / "bop")
    _, converted_camera = read_scene_images(find_scene(tmp_path / "bop/train"))[0].read()
    assert converted_camera == DISTORTED_CAMERA


def test_the_robot_hides_parts_and_has_no_label(render):
    without_robot = render("without", "--n", 12)
    with_robot = render("with", "--n", 12, "--robot", ARM, "--set=scene.robot={prob: 1, offset: [0, 0.3]}")

    frames_showing_robot = 0
    frames_with_part_hidden = 0
    for before, after in zip(without_robot, with_robot, strict=True):
        assert len(before.instances) == len(after.instances)
        assert (after.depth <= before.depth + 1e-3)[before.depth > 0].all()
        frames_showing_robot += (after.depth < before.depth - 1e-3).any()
        frames_with_part_hidden += (before.instances[0].visible & ~after.instances[0].visible).any()
    assert frames_showing_robot >= 6
    assert frames_with_part_hidden >= 1

    with pytest.raises(SystemExit):  # A robot cannot be added to a dataset that was started without one.
        render("without", "--n", 13, "--robot", ARM)


def large_instances(frame):
    return [instance for instance in frame.instances if instance.mask.sum() > 60]


@pytest.mark.e2e
def test_replicator_labels_them_as_warp_does(render, camera_file, fake_isaac):
    arguments = ["--n", 4, "--camera", camera_file, "--robot", ARM, "--set=scene.robot.prob=1"]
    warp_dataset = render("warp", *arguments, "--backend=warp")
    own_scene_for_each_frame = "--set=replicator.views=1"  # As with Warp.
    replicator_dataset = render("replicator", *arguments, own_scene_for_each_frame, "--isaac-python", fake_isaac.python)
    assert len(fake_isaac.events("start")) == 1

    agreements = []
    for frame, warp_frame in zip(replicator_dataset, warp_dataset, strict=True):
        for instance, expected in zip(large_instances(frame), large_instances(warp_frame), strict=True):
            assert instance.object_id == expected.object_id
            assert np.array_equal(instance.camera_from_part, expected.camera_from_part)
            agreements.append(iou(instance.mask, expected.mask))
            agreements.append(1 - (instance.visible ^ expected.visible).sum() / expected.mask.sum())
    assert len(agreements) > 8
    assert np.mean(agreements) > 0.94
