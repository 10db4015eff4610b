"""Distances between feature distributions, against torchmetrics and hand-worked values."""

from math import exp

import numpy as np
import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from perception.metrics.distances import frechet, kid, mmd, mmd_test

DIMENSIONS = 12


class IdentityExtractor(torch.nn.Module):
    """Takes the place of Inception in torchmetrics, so that it compares our features as they are."""

    num_features = DIMENSIONS

    def forward(self, features):
        return features


def compute_with_torchmetrics(metric, a, b):
    metric.update(torch.from_numpy(a), real=True)
    metric.update(torch.from_numpy(b), real=False)
    return metric.compute()


@pytest.fixture
def samples(rng):
    """Two samples that differ in both mean and covariance."""
    a = rng.normal(size=(80, DIMENSIONS))
    b = rng.normal(0.3, 1, (80, DIMENSIONS)) @ rng.normal(0, 0.4, (DIMENSIONS, DIMENSIONS))
    return a, b


def test_frechet_equals_torchmetrics_on_samples_of_unequal_size(samples):
    a, b = samples
    expected = compute_with_torchmetrics(FrechetInceptionDistance(IdentityExtractor()), a, b[:50])
    assert frechet(a, b[:50]) == pytest.approx(expected.item(), rel=1e-6)


def test_frechet_is_exact_for_twenty_samples_in_2048_dimensions(rng):
    a = rng.normal(size=(20, 2048))
    assert frechet(a, a) == pytest.approx(0, abs=1e-8)
    assert frechet(a, a + 0.5) == pytest.approx(2048 * 0.25)


@pytest.mark.filterwarnings("ignore:Metric `Kernel Inception Distance`")
def test_kid_equals_torchmetrics(samples, rng):
    a, b = samples
    metric = KernelInceptionDistance(IdentityExtractor(), subsets=2, subset_size=80)
    expected, _ = compute_with_torchmetrics(metric, a, b)
    assert kid(a, b, rng) == pytest.approx(expected.item(), rel=1e-6)
    assert kid(a, b, rng, subsets=200, subset_size=40) == pytest.approx(expected.item(), rel=0.1)


def test_mmd_equals_a_hand_worked_value():
    a = torch.tensor([[0.0], [1]])
    b = torch.tensor([[3.0], [5]])

    # The squared distances are 1 within a, 4 within b, and 9, 25, 4 and 16 between the two.
    # Their lower median is 4, so the bandwidths 1 and 2 give exp(-d / 4) and exp(-d / 8).
    def kernel(squared_distance):
        return (exp(-squared_distance / 4) + exp(-squared_distance / 8)) / 2

    expected = kernel(1) + kernel(4) - 2 * (kernel(9) + kernel(25) + kernel(4) + kernel(16)) / 4
    assert expected == pytest.approx(0.91686, abs=1e-5)
    assert mmd(a, b, bandwidths=(1, 2)).item() == pytest.approx(expected)


def test_the_permutation_test_detects_a_shift_and_is_calibrated_without_one(rng):
    _, p_value = mmd_test(rng.normal(size=(40, 5)), rng.normal(1, 1, (30, 5)), rng)
    assert p_value == pytest.approx(0.001)

    null_p_values = []
    for _ in range(60):
        _, p_value = mmd_test(rng.normal(size=(15, 5)), rng.normal(size=(20, 5)), rng, permutations=99)
        null_p_values.append(p_value)
    assert np.mean(null_p_values) == pytest.approx(0.5, abs=0.12)


def test_identical_features_give_zero_and_no_significance(rng):
    statistic, p_value = mmd_test(np.ones((5, 3)), np.ones((6, 3)), rng)
    assert statistic == pytest.approx(0)
    assert p_value == pytest.approx(1)
