"""Scores of how well a result in simulation carries over to reality."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import wilcoxon

_NEIGHBOURS = 3  # The k of the k-nearest-neighbour distances.
_MIN_RELATIVE_STD = 0.01  # Over the largest standard deviation. A feature that varies less counts as constant.


def relative_gap(sim: float, real: float) -> float | None:
    """Returns (sim - real) / |sim|, or None if the score in simulation is 0."""
    if not sim:
        return None
    return (sim - real) / abs(sim)


def similarity(sim: float, real: float) -> float:
    """Returns 1 - |sim - real| / max(sim, real), for two scores that are not negative."""
    if sim == real:
        return 1.0
    return 1 - abs(sim - real) / max(sim, real)


def reality_gap_index(sim: np.ndarray, real: np.ndarray) -> float | None:
    """How far apart the means of features (n, D) and (m, D) are, in real standard deviations, averaged over features.

    A feature that is nearly constant in reality is left out, since it would swamp the rest. Returns None if all are.
    """
    real_std = np.asarray(real, float).std(axis=0, ddof=1)
    varies = real_std > _MIN_RELATIVE_STD * real_std.max()
    if not varies.any():
        return None
    mean_differences = np.abs(sim.mean(axis=0) - real.mean(axis=0))
    return float((mean_differences[varies] / real_std[varies]).mean())


def dtw_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The dynamic time warping distance of paths (n, D) and (m, D): the least sum of distances over any alignment."""
    previous_row = np.append(0.0, np.full(len(b), np.inf))
    for point in a:
        costs = np.linalg.norm(b - point, axis=1)
        cumulative_costs = costs.cumsum()
        # An alignment enters this row of the table from the previous one, and then runs along it. So a running
        # minimum over the entry points fills in the whole row at once.
        entry_costs = np.minimum(previous_row[:-1], previous_row[1:]) + costs - cumulative_costs
        previous_row = np.append(np.inf, np.minimum.accumulate(entry_costs) + cumulative_costs)
    return float(previous_row[-1])


def normalised_dtw(reference: np.ndarray, path: np.ndarray, tolerance: float) -> float:
    """nDTW: 1 for a path that follows the reference at any pace, and 1 / e for one that stays `tolerance` away."""
    return float(np.exp(-dtw_distance(reference, path) / (len(reference) * tolerance)))


def signed_rank_p(sim: np.ndarray, real: np.ndarray) -> float:
    """The p-value of Wilcoxon's two-sided signed-rank test, on paired values (n,) and (n,)."""
    differences = np.round(sim - real, 9)  # Rounding errors would break the ties.
    if not differences.any():
        return 1.0
    return float(wilcoxon(differences).pvalue)


def weighted_score(scores: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """The weighted mean of the scores that are present. The weights of missing ones are ignored."""
    return float(np.average(list(scores.values()), weights=[weights[name] for name in scores]))


def relative_knn_distance(sim: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Measures how far each real feature vector (m, D) is from the simulated ones (n, D).

    Returns each one's mean distance (m,) to its nearest simulated neighbours, and the index (m,) of the nearest. The
    distances are relative: 1 is the median of the same distance among the simulated vectors.
    """
    within_sim = np.sort(cdist(sim, sim), axis=1)[:, 1 : 1 + _NEIGHBOURS]  # The first column is the vector itself.
    typical_distance = max(float(np.median(within_sim.mean(axis=1))), 1e-12)
    real_to_sim = cdist(real, sim)
    neighbour_distances = np.sort(real_to_sim, axis=1)[:, :_NEIGHBOURS].mean(axis=1)
    return neighbour_distances / typical_distance, real_to_sim.argmin(axis=1)


def project_to_2d(sim: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Projects features (n, D) and (m, D) to (n, 2) and (m, 2), for a scatter plot.

    The first axis is the line between the two means, and the second is the first principal component of the rest. So
    the plot cannot hide an offset between the domains, as plain PCA may.
    """
    pooled = np.vstack([sim, real]) - sim.mean(axis=0)
    mean_offset = real.mean(axis=0) - sim.mean(axis=0)
    first_axis = mean_offset / max(float(np.linalg.norm(mean_offset)), 1e-12)
    remainder = pooled - np.outer(pooled @ first_axis, first_axis)
    _, _, principal_axes = np.linalg.svd(remainder - remainder.mean(axis=0), full_matrices=False)
    points = pooled @ np.column_stack([first_axis, principal_axes[0]])
    return points[: len(sim)], points[len(sim) :]
