from dataclasses import replace

import numpy as np
import pytest

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.pnp import solve_pose
from perception.geometry.poses import invert, orbit, random_rotation, rigid, rotation_between, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import crop_view, whole_view

CAMERA = Camera(640, 480, 500.0, 510.0, 330.0, 230.0)


def test_projection_by_hand():
    assert CAMERA.project(np.array([0.2, -0.1, 2.0])) == pytest.approx([380, 204.5])


@pytest.mark.parametrize("distortion", [(0.0,) * 5, (-0.1, 0.03, 0.001, -0.002, 0.0)])
def test_rays_undo_projection(distortion, rng):
    camera = replace(CAMERA, distortion=distortion)
    pixels = rng.uniform((0, 0), (640, 480), (50, 2))
    assert camera.project(camera.rays(pixels) * 3) == pytest.approx(pixels, abs=0.02)


def test_halving_a_camera_maps_each_block_of_four_to_one_pixel():
    assert CAMERA.scaled(0.5).rays(pixel_centres((3, 2))) == pytest.approx(CAMERA.rays(pixel_centres((3, 2), 2)))


def test_rotation_between_holds_for_random_equal_and_opposite_directions(rng):
    for start in rng.normal(size=(20, 3)):
        for end in (rng.normal(size=3), start, -start):
            assert rotation_between(start, end) @ start / np.linalg.norm(start) == pytest.approx(
                end / np.linalg.norm(end)
            )


def test_an_orbiting_camera_faces_its_target_with_up_at_the_top():
    target = np.array([1.0, 2, 0.5])
    camera_from_world = invert(orbit(target, 2.0, 0.7, 0.4))
    assert transform(camera_from_world, target) == pytest.approx([0, 0, 2])
    assert transform(camera_from_world, target + np.array([0, 0, 0.1]))[1] < 0


def test_a_close_view_centres_the_part_at_the_asked_size():
    centre = np.array([0.3, -0.2, 0.9])
    view = crop_view(centre, 0.1, 96, 0.5, roll=0.3)
    assert view.project(centre) == pytest.approx([47.5, 47.5])
    assert view.project(centre + view.camera_from_view[:, 0] * 0.05) == pytest.approx([71.5, 47.5])


def test_a_whole_view_is_padded_to_the_networks_stride():
    lens = whole_view(CAMERA, 0.3).lens
    assert (lens.width, lens.height) == (192, 144)
    assert whole_view(CAMERA, 0.31).lens.width == 208


def test_the_rasteriser_gives_the_exact_depth_of_a_slanted_square():
    corners = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0.0]]) * 0.1
    corners[:, 2] = corners[:, 0]
    square = Part(corners, np.array([[0, 1, 2], [0, 2, 3]]), 0.35)
    depth = draw_depth(square, rigid(translation=np.array([0, 0, 1.0])), CAMERA)
    assert depth[230, 350] == pytest.approx(1 / (1 - 20 / 500))
    assert np.flatnonzero(depth[230])[[0, -1]].tolist() == [275, 375]


@pytest.mark.parametrize("origin", [0.0, 50.0])
def test_pnp_survives_a_third_of_wrong_matches_and_a_far_origin(origin, rng):
    for _ in range(5):
        points = rng.uniform(-0.1, 0.1, (150, 3))
        truth = rigid(random_rotation(rng), np.array([0.1, 0, 0.8]))
        pixels = CAMERA.project(transform(truth, points)) + rng.normal(0, 0.5, (150, 2))
        pixels[::3] += rng.normal(0, 40, (50, 2))
        pose = solve_pose(points + origin, pixels, rng.uniform(0.5, 1, 150), CAMERA, 3.0)
        assert np.abs(transform(pose, points + origin) - transform(truth, points)).max() < 0.005


def test_pnp_gives_up_on_too_few_or_identical_matches():
    assert solve_pose(np.zeros((3, 3)), np.zeros((3, 2)), np.ones(3), CAMERA, 3.0) is None
    assert solve_pose(np.zeros((30, 3)), np.zeros((30, 2)), np.ones(30), CAMERA, 3.0) is None
