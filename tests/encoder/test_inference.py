import cv2
import numpy as np
import pytest
import torch

from perception.encoder.inference import cut_views
from perception.geometry.camera import Camera
from perception.geometry.views import crop_view, cut_view, whole_view
from perception.runtime.pose.maps import network_inputs


def cut_views_in_torch(frame, camera, views):
    """Returns images (B, h, w, 3)."""
    inputs = {name: torch.from_numpy(value) for name, value in network_inputs(frame, camera, views).items()}
    return cut_views(**inputs).permute(0, 2, 3, 1).numpy()


def test_the_graph_cuts_views_as_opencv_does_through_a_distorting_lens(rng):
    frame = cv2.resize(rng.integers(256, size=(20, 30, 3), dtype=np.uint8), (150, 100))
    camera = Camera(150, 100, 120.0, 125.0, 80.0, 45.0, (-0.2, 0.05, 0.01, -0.02, 0.01))
    views = [crop_view(np.array([x, 0.1, 1]), 0.4, 32, 0.9, roll=x) for x in (-0.3, 0.2)]
    images = cut_views_in_torch(frame, camera, views)
    for image, view in zip(images, views, strict=True):
        assert np.abs(image - cut_view(frame, camera, view)).max() < 2


def test_a_halved_frame_is_the_mean_of_each_four_pixels(rng):
    frame = rng.integers(256, size=(64, 96, 3), dtype=np.uint8)
    camera = Camera(96, 64, 90.0, 80.0, 50.0, 30.0)
    (image,) = cut_views_in_torch(frame, camera, [whole_view(camera, 0.5)])
    assert image == pytest.approx(frame.reshape(32, 2, 48, 2, 3).mean(axis=(1, 3)), abs=0.02)
