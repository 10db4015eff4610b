from dataclasses import replace

import numpy as np
import pytest
import torch

from perception.data.augment import AugmentConfig, recolour
from perception.data.samples import depth_sample
from perception.encoder.depth import DepthNoiseConfig, depth_planes, relief, sense_depth
from perception.encoder.inference import cut_relief
from perception.formats.bop import Frame
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.views import crop_view
from perception.runtime.pose.maps import network_inputs
from perception.scene.framing import cut_frame

CLEAN = DepthNoiseConfig(0, 0, 0, 0, 0, 0)
STEP = np.where(np.arange(64) < 32, 1, 2).astype(np.float32)[None].repeat(64, axis=0)


def errors(config, rng):
    return np.array([sense_depth(STEP, 100, config, rng) - STEP for _ in range(60)])


def test_noise_grows_with_the_square_of_the_range_and_bias_with_the_range(rng):
    assert not errors(CLEAN, rng).any()
    noise, bias = errors(replace(CLEAN, noise_mm=6), rng), errors(replace(CLEAN, bias=0.02), rng)
    assert noise[..., :32].std() == pytest.approx(0.006 / 3**0.5, rel=0.2)
    assert noise[..., 32:].std() / noise[..., :32].std() == pytest.approx(4, rel=0.05)
    assert bias[..., 32].std() / bias[..., 31].std() == pytest.approx(2, rel=0.05)
    assert np.diff(bias, axis=1).std() < 0.1 * bias.std()


def test_holes_fall_anywhere_and_dropout_only_on_edges(rng):
    assert (errors(replace(CLEAN, hole_share=0.2), rng) < 0).mean() == pytest.approx(0.1, abs=0.02)
    lost = (errors(replace(CLEAN, edge_dropout=4), rng) < 0).mean(axis=(0, 1))
    assert lost[32] > 0.5
    assert not lost[:26].any()


def test_relief_is_the_same_from_any_distance_and_blank_in_holes():
    bump = 0.004 * torch.from_numpy(np.hypot(*(pixel_centres((48, 48)) - 24).T) < 8).float()
    near, far = (
        relief(
            depth_planes(((distance - bump) * (torch.arange(48) != 5))[None]).permute(0, 3, 1, 2),
            torch.tensor([500 * distance]),
        )[0]
        for distance in (1.0, 6.0)
    )
    assert torch.allclose(near, far, atol=0.003)
    assert near[1, 24, 24] > 0.53
    assert near[:, 9, 5].tolist() == [0.5, 0.5, 0]
    assert near[:, 46, 6].tolist() == pytest.approx([0.5, 0.5, 1], abs=1e-3)


def test_the_graph_sees_depth_as_training_does_in_a_turned_view():
    camera = Camera(400, 300, 300.0, 300.0, 210.0, 140.0, (-0.1, 0, 0, 0, 0))
    depth = (1 + 0.02 * np.sin(pixel_centres((300, 400)) / 9).sum(axis=-1)).astype(np.float32)
    frame, view = (
        Frame(np.zeros((300, 400, 3), np.uint8), depth, camera, []),
        crop_view(np.array([0.35, 0.1, 1]), 0.3, 48, 0.9),
    )
    inputs = network_inputs(frame.rgb, camera, [view], depth, "depth")
    exported = cut_relief(**{name: torch.from_numpy(value) for name, value in inputs.items()})
    cut = cut_frame(frame, view)
    sample = depth_sample(cut, cut.depth, np.eye(2, 3), 48)
    trained = relief(torch.tensor(sample["depth"][None]), torch.tensor(sample["focal"][None]))
    assert (exported - trained).abs().mean() < 0.1 * trained[:, :2].std()


def test_vignetting_darkens_smoothly_and_no_more_than_asked():
    still = replace(AugmentConfig().narrowed(0), vignetting=0.4)
    images = recolour(torch.ones(40, 3, 32, 32), still, torch.Generator().manual_seed(0))
    assert 0.6 <= images.min() < 0.65
    assert images.diff(dim=3).abs().max() < 0.05
