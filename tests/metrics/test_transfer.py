import itertools

import numpy as np
import pytest

from perception.metrics import transfer


def test_the_scores_match_hand_worked_values():
    assert transfer.relative_gap(80, 60) == 0.25
    assert transfer.relative_gap(-2, -3) == 0.5
    assert transfer.relative_gap(0, 5) is None
    assert [transfer.similarity(*pair) for pair in ((80, 60), (60, 80), (0, 0), (0, 5))] == [0.75, 0.75, 1, 0]
    assert transfer.weighted_score({"a": 1, "b": 0}, {"a": 0.3, "b": 0.1, "c": 0.6}) == pytest.approx(0.75)


def test_the_index_counts_real_deviations_and_passes_over_a_dead_feature():
    real = np.array([[-1, 0, 7], [0, 2, 7], [1, 4, 7.0]])
    assert transfer.reality_gap_index(np.array([[3, 0, 9.0]]), real) == pytest.approx((3 / 1 + 2 / 2) / 2)
    assert transfer.reality_gap_index(real, np.ones((3, 3))) is None


def test_warping_equals_the_plain_recurrence(rng):
    for _ in range(30):
        a, b = (rng.normal(size=(rng.integers(1, 9), 3)) for _ in range(2))
        table = np.full((len(a) + 1, len(b) + 1), np.inf)
        table[0, 0] = 0
        for i, j in itertools.product(range(len(a)), range(len(b))):
            table[i + 1, j + 1] = np.linalg.norm(a[i] - b[j]) + min(table[i, j], table[i, j + 1], table[i + 1, j])
        assert transfer.warped_distance(a, b) == pytest.approx(table[-1, -1])


def test_warping_forgives_the_pace_and_not_the_place():
    path = np.linspace([0, 0, 0], [1, 0, 0], 11)
    assert transfer.normalised_dtw(path, path.repeat(3, axis=0), 0.03) == pytest.approx(1)
    assert transfer.normalised_dtw(path, path + np.array([0, 0.03, 0]), 0.03) == pytest.approx(1 / np.e)


def test_six_pairs_that_all_differ_one_way_are_significant():
    values = np.arange(1.0, 7)
    assert transfer.signed_rank_p(values, 2 * values) == pytest.approx(2 / 2**6)
    assert transfer.signed_rank_p(values, values) == 1


def test_an_outlier_is_remote_and_the_map_shows_an_offset_across_the_widest_spread(rng):
    sim = rng.normal(size=(200, 6)) * (9, 9, 1, 1, 1, 0.1)
    distances, nearest = transfer.remoteness(sim, np.array([sim[5] + 0.01, sim[7] + (0, 0, 0, 0, 0, 30)]))
    assert nearest.tolist() == [5, 7]
    assert distances[0] < 1.5 < 5 < distances[1]
    ours, theirs = transfer.flattened(sim, sim + np.array([0, 0, 0, 0, 0, 2]))
    assert ours[:, 0].max() < theirs[:, 0].min()
    assert ours[:, 1].std() > 8
