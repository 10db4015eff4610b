from math import exp

import numpy as np
import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from perception.metrics.distances import frechet, kid, mmd, mmd_test


class Unchanged(torch.nn.Module):
    """Hands torchmetrics our features as they are."""

    num_features = 12

    def forward(self, features):
        return features


def reference(metric, a, b):
    metric.update(torch.from_numpy(a), real=True)
    metric.update(torch.from_numpy(b), real=False)
    return metric.compute()


@pytest.fixture
def sets(rng):
    return rng.normal(size=(80, 12)), rng.normal(0.3, 1, (80, 12)) @ rng.normal(0, 0.4, (12, 12))


def test_frechet_equals_torchmetrics(sets):
    a, b = sets[0], sets[1][:50]
    assert frechet(a, b) == pytest.approx(reference(FrechetInceptionDistance(Unchanged()), a, b).item(), rel=1e-6)


@pytest.mark.filterwarnings("ignore:Metric `Kernel Inception Distance`")
def test_kid_equals_torchmetrics(sets, rng):
    expected, _ = reference(KernelInceptionDistance(Unchanged(), subsets=2, subset_size=80), *sets)
    assert kid(*sets, rng) == pytest.approx(expected.item(), rel=1e-6)
    assert kid(*sets, rng, subsets=200, subset_size=40) == pytest.approx(expected.item(), rel=0.1)


def test_mmd_equals_a_hand_worked_value():
    # a = {0, 1} and b = {3, 5}. Squared distances are 1 within a, 4 within b, and 9, 25, 4, 16 across.
    # Their lower median is 4, so bandwidths 1 and 2 give exp(-d / 4) and exp(-d / 8).
    def kernel(square):
        return (exp(-square / 4) + exp(-square / 8)) / 2

    expected = kernel(1) + kernel(4) - 2 * (kernel(9) + kernel(25) + kernel(4) + kernel(16)) / 4
    assert expected == pytest.approx(0.91686, abs=1e-5)
    assert mmd(torch.tensor([[0.0], [1]]), torch.tensor([[3.0], [5]]), (1, 2)).item() == pytest.approx(expected)


def test_the_permutation_test_tells_a_shift_from_none(rng):
    assert mmd_test(rng.normal(size=(40, 5)), rng.normal(1, 1, (30, 5)), rng)[1] == pytest.approx(0.001)
    same = [mmd_test(rng.normal(size=(15, 5)), rng.normal(size=(20, 5)), rng, 99)[1] for _ in range(60)]
    assert np.mean(same) == pytest.approx(0.5, abs=0.12)


def test_twenty_samples_in_2048_dimensions_are_exact(rng):
    a = rng.normal(size=(20, 2048))
    assert frechet(a, a) == pytest.approx(0, abs=1e-8)
    assert frechet(a, a + 0.5) == pytest.approx(2048 * 0.25)


def test_identical_images_give_zero_and_no_significance(rng):
    assert mmd_test(np.ones((5, 3)), np.ones((6, 3)), rng) == pytest.approx((0, 1))
