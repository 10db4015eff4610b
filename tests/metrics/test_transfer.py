"""Sim-to-real transfer scores, against hand-worked values."""

import itertools

import numpy as np
import pytest

from perception.metrics import transfer


@pytest.mark.parametrize(("sim", "real", "expected"), [(80, 60, 0.25), (-2, -3, 0.5), (0, 5, None)])
def test_relative_gap(sim, real, expected):
    assert transfer.relative_gap(sim, real) == expected


@pytest.mark.parametrize(("sim", "real", "expected"), [(80, 60, 0.75), (60, 80, 0.75), (0, 0, 1), (0, 5, 0)])
def test_similarity(sim, real, expected):
    assert transfer.similarity(sim, real) == expected


def test_a_weighted_score_ignores_the_weights_of_missing_scores():
    assert transfer.weighted_score({"a": 1, "b": 0}, {"a": 0.3, "b": 0.1, "c": 0.6}) == pytest.approx(0.75)


def test_the_reality_gap_index_counts_real_standard_deviations_and_skips_a_constant_feature():
    real = np.array([[-1, 0, 7], [0, 2, 7], [1, 4, 7.0]])
    assert transfer.reality_gap_index(np.array([[3, 0, 9.0]]), real) == pytest.approx((3 / 1 + 2 / 2) / 2)
    assert transfer.reality_gap_index(real, np.ones((3, 3))) is None


def textbook_dtw(a, b):
    table = np.full((len(a) + 1, len(b) + 1), np.inf)
    table[0, 0] = 0
    for i, j in itertools.product(range(len(a)), range(len(b))):
        table[i + 1, j + 1] = np.linalg.norm(a[i] - b[j]) + min(table[i, j], table[i, j + 1], table[i + 1, j])
    return table[-1, -1]


def test_dynamic_time_warping_equals_the_textbook_recurrence(rng):
    for _ in range(30):
        a = rng.normal(size=(rng.integers(1, 9), 3))
        b = rng.normal(size=(rng.integers(1, 9), 3))
        assert transfer.dtw_distance(a, b) == pytest.approx(textbook_dtw(a, b))


def test_normalised_dtw_ignores_the_pace_but_not_an_offset():
    path = np.linspace([0, 0, 0], [1, 0, 0], 11)
    slower = path.repeat(3, axis=0)
    shifted = path + np.array([0, 0.03, 0])
    assert transfer.normalised_dtw(path, slower, tolerance=0.03) == pytest.approx(1)
    assert transfer.normalised_dtw(path, shifted, tolerance=0.03) == pytest.approx(1 / np.e)


def test_six_pairs_that_all_differ_one_way_are_significant():
    values = np.arange(1.0, 7)
    assert transfer.signed_rank_p(values, 2 * values) == pytest.approx(2 / 2**6)
    assert transfer.signed_rank_p(values, values) == 1


@pytest.fixture
def sim_features(rng):
    """They vary most in the first two dimensions, and least in the last."""
    return rng.normal(size=(200, 6)) * (9, 9, 1, 1, 1, 0.1)


def test_an_outlier_is_far_from_its_nearest_simulated_neighbours(sim_features):
    inlier = sim_features[5] + 0.01
    outlier = sim_features[7] + (0, 0, 0, 0, 0, 30)
    distances, nearest = transfer.relative_knn_distance(sim_features, np.array([inlier, outlier]))
    assert nearest.tolist() == [5, 7]
    assert distances[0] < 1.5
    assert distances[1] > 5


def test_the_projection_shows_an_offset_that_pca_would_hide(sim_features):
    real_features = sim_features + np.array([0, 0, 0, 0, 0, 2])
    sim_points, real_points = transfer.project_to_2d(sim_features, real_features)
    assert sim_points[:, 0].max() < real_points[:, 0].min()
    assert sim_points[:, 1].std() > 8
