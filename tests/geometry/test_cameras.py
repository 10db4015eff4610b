"""Cameras, views and the rasterizer."""

from dataclasses import replace

import numpy as np
import pytest

from perception.geometry.camera import NO_DISTORTION, Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import rigid
from perception.geometry.raster import draw_depth
from perception.geometry.views import crop_view, whole_view

CAMERA = Camera(640, 480, 500.0, 510.0, 330.0, 230.0)


def test_projection_equals_a_hand_worked_value():
    assert CAMERA.project(np.array([0.2, -0.1, 2.0])) == pytest.approx([380, 204.5])


@pytest.mark.parametrize("distortion", [NO_DISTORTION, (-0.1, 0.03, 0.001, -0.002, 0.0)])
def test_projection_undoes_back_projection(distortion, rng):
    camera = replace(CAMERA, distortion=distortion)
    pixels = rng.uniform((0, 0), (640, 480), (50, 2))
    assert camera.project(camera.rays(pixels) * 3) == pytest.approx(pixels, abs=0.02)


def test_halving_a_camera_maps_each_block_of_four_pixels_to_one():
    pixel_rays = CAMERA.scaled(0.5).rays(pixel_centres((3, 2)))
    block_rays = CAMERA.rays(pixel_centres((3, 2), stride=2))
    assert pixel_rays == pytest.approx(block_rays)


def test_a_crop_centres_the_part_at_the_requested_size():
    centre = np.array([0.3, -0.2, 0.9])
    view = crop_view(centre, diameter=0.1, size=96, span=0.5, roll=0.3)
    right_edge = centre + view.camera_from_view[:, 0] * 0.05
    assert view.project(centre) == pytest.approx([47.5, 47.5])
    assert view.project(right_edge) == pytest.approx([47.5 + 24, 47.5])


def test_a_whole_view_is_padded_to_the_networks_stride():
    intrinsics = whole_view(CAMERA, 0.3).intrinsics
    assert (intrinsics.width, intrinsics.height) == (192, 144)
    assert whole_view(CAMERA, 0.31).intrinsics.width == 208


def test_the_rasterizer_gives_the_exact_depth_of_a_slanted_square():
    corners = 0.1 * np.array([[-1, -1, -1], [1, -1, 1], [1, 1, 1], [-1, 1, -1]])  # In the plane z = x.
    square = Part(corners, np.array([[0, 1, 2], [0, 2, 3]]), 0.35)
    depth = draw_depth(square, rigid(translation=np.array([0, 0, 1.0])), CAMERA)
    assert depth[230, 350] == pytest.approx(1 / (1 - 20 / 500))
    covered_columns = np.flatnonzero(depth[230])
    assert covered_columns[0] == 275
    assert covered_columns[-1] == 375
