from dataclasses import replace

import pytest
import torch

from perception.data.augment import AugmentConfig, recolour


def test_narrowing_scales_amounts_and_takes_powers_of_factors():
    halved = AugmentConfig(exposure=4, noise=0.2, roll_deg=10).narrowed(0.5)
    assert halved.exposure == 2
    assert halved.noise == pytest.approx(0.1)
    assert halved.roll_deg == 5


def test_vignetting_darkens_smoothly_and_no_more_than_asked():
    only_vignetting = replace(AugmentConfig().narrowed(0), vignetting=0.4)
    images = recolour(torch.ones(40, 3, 32, 32), only_vignetting, torch.Generator().manual_seed(0))
    assert 0.6 <= images.min() < 0.65
    assert images.diff(dim=3).abs().max() < 0.05
