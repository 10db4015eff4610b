"""Colour orders and resolutions of camera frames."""

import cv2
import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.camera import pixel_centres
from perception.runtime import Camera, CameraFrame

CAMERA = Camera(640, 480, 570.0, 575.0, 335.0, 230.0, (-0.2, 0.05, 0.002, -0.001, 0.0))


def test_every_colour_order_gives_the_same_rgb(rng):
    rgb = rng.integers(256, size=(4, 6, 3), dtype=np.uint8)
    channels_by_order = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 0], "bgra": [2, 1, 0, 0]}
    for order, channels in channels_by_order.items():
        assert (CameraFrame(rgb[..., channels], order).rgb == rgb).all()
    assert (CameraFrame(rgb[..., 0], "grey").rgb == rgb[..., :1]).all()


@pytest.mark.parametrize(
    ("pixels", "order", "message"),
    [
        (np.zeros((4, 4, 3), np.uint8), "yuv", "Choose among rgb"),
        (np.zeros((4, 4, 4), np.uint8), "bgr", r"\(height, width, 3\)"),
        (np.zeros((4, 4, 3)), "rgb", "float64"),
        (None, "bgr", "The frame is object"),
    ],
)
def test_a_frame_that_is_not_as_stated_is_refused(pixels, order, message):
    with pytest.raises(UserError, match=message):
        CameraFrame(pixels, order)


@pytest.mark.parametrize(
    ("size", "stretched"),
    [((320, 240), False), ((1280, 960), False), ((427, 320), False), ((300, 300), True)],
)
def test_the_scaled_intrinsics_project_a_point_to_its_spot_in_the_resized_frame(size, stretched):
    point = np.array([0.4, -0.25, 1.0])
    offsets = pixel_centres((480, 640)) - CAMERA.project(point)
    spot = (255 * np.exp(-np.square(offsets).sum(axis=2) / 100)).astype(np.uint8)
    frame = CameraFrame(cv2.resize(spot, size), "grey", stretched=stretched)

    moments = cv2.moments(frame.pixels)
    centroid = [moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]]
    assert frame.scaled_intrinsics(CAMERA).project(point) == pytest.approx(centroid, abs=0.05)


def test_another_aspect_ratio_is_refused_since_it_may_be_a_crop():
    with pytest.raises(UserError, match="another shape"):
        CameraFrame(np.zeros((720, 1280), np.uint8), "grey").scaled_intrinsics(CAMERA)
