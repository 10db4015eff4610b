from dataclasses import replace

import numpy as np
import torch

from perception.data.augment import AugmentConfig, CameraArtefacts, recolour
from perception.geometry.camera import pixel_centres


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_camera_artefacts_do_not_move_the_image(rng):
    central_dot = np.zeros((33, 33, 3), np.uint8)
    central_dot[14:19, 14:19] = 255
    always_blur = CameraArtefacts(AugmentConfig(blur_prob=1, jpeg_prob=0))
    images = always_blur([central_dot] * 60, rng)[..., 0]

    weighted_positions = (images[..., None] * pixel_centres((33, 33))).sum(axis=(1, 2))
    centroids = weighted_positions / images.sum(axis=(1, 2))[:, None]
    assert np.abs(centroids - 16).max() < 0.1
    was_changed = (images != central_dot[..., 0]).any(axis=(1, 2))
    assert was_changed.mean() > 0.8


def test_recolouring_depends_only_on_its_generator():
    grey = torch.full((4, 3, 8, 8), 0.5)
    first = recolour(grey, AugmentConfig(), seeded(1))
    assert torch.equal(first, recolour(grey, AugmentConfig(), seeded(1)))
    assert not torch.allclose(first, recolour(grey, AugmentConfig(), seeded(2)))


def test_vignetting_darkens_smoothly_and_no_more_than_asked():
    only_vignetting = replace(AugmentConfig().narrowed(0), vignetting=0.4)
    images = recolour(torch.ones(40, 3, 32, 32), only_vignetting, seeded(0))
    assert 0.6 <= images.min() < 0.65
    assert images.diff(dim=3).abs().max() < 0.05
