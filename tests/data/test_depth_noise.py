from dataclasses import replace

import numpy as np
import pytest

from perception.data.depth_noise import DepthNoiseConfig, sense_depth

NO_NOISE = DepthNoiseConfig(noise_mm=0, grain=0, jitter=0, bias=0, hole_share=0, edge_dropout=0)


def depth_errors(rng, **faults):
    """(60, 64, 64) errors in metres, of a scene whose left half is 1 m away and whose right half is 2 m away."""
    depth = np.ones((64, 64), np.float32)
    depth[:, 32:] = 2
    config = replace(NO_NOISE, **faults)
    return np.array([sense_depth(depth, 100, config, rng) - depth for _ in range(60)])


def test_without_faults_the_depth_is_exact(rng):
    assert not depth_errors(rng).any()


def test_noise_grows_with_the_square_of_the_range(rng):
    errors = depth_errors(rng, noise_mm=6)
    near_deviation = errors[..., :32].std()
    assert near_deviation == pytest.approx(0.006 / 3**0.5, rel=0.2)  # The RMS of a uniform draw up to 6 mm.
    assert errors[..., 32:].std() / near_deviation == pytest.approx(4, rel=0.05)


def test_bias_is_smooth_and_grows_with_the_range(rng):
    errors = depth_errors(rng, bias=0.02)
    assert errors[..., 32].std() / errors[..., 31].std() == pytest.approx(2, rel=0.05)
    assert np.diff(errors, axis=1).std() < 0.1 * errors.std()


def test_holes_cover_half_of_their_largest_fraction_on_average(rng):
    is_missing = depth_errors(rng, hole_share=0.2) < 0
    assert is_missing.mean() == pytest.approx(0.1, abs=0.02)


def test_dropout_falls_only_on_edges(rng):
    missing_by_column = (depth_errors(rng, edge_dropout=4) < 0).mean(axis=(0, 1))
    assert missing_by_column[32] > 0.5
    assert not missing_by_column[:26].any()
