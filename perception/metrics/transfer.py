"""How well a result in simulation carries over to reality."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import wilcoxon

_NEIGHBOURS = 3


def relative_gap(sim: float, real: float) -> float | None:
    """(sim - real) / |sim|, which has no value where the simulation scores 0."""
    return (sim - real) / abs(sim) if sim else None


def similarity(sim: float, real: float) -> float:
    """1 - |sim - real| / max, of two scores that are not negative."""
    return 1 - abs(sim - real) / max(sim, real) if sim != real else 1.0


def reality_gap_index(sim: np.ndarray, real: np.ndarray) -> float | None:
    """The mean difference of features (n, D) and (m, D), in the real ones' standard deviations.

    A feature that is nearly constant in reality is left out: it would swamp the rest.
    """
    spread = np.asarray(real, float).std(axis=0, ddof=1)
    varied = spread > 0.01 * spread.max()
    return (
        float((np.abs(sim.mean(axis=0) - real.mean(axis=0))[varied] / spread[varied]).mean()) if any(varied) else None
    )


def warped_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Dynamic time warping of paths (n, D) and (m, D): the least sum of distances over matches in order."""
    above = np.append(0.0, np.full(len(b), np.inf))
    for point in a:
        costs = np.linalg.norm(b - point, axis=1)
        sums = costs.cumsum()
        # A match enters this row from above, and then runs along it.
        entries = np.minimum(above[:-1], above[1:]) + costs - sums
        above = np.append(np.inf, np.minimum.accumulate(entries) + sums)
    return float(above[-1])


def normalised_dtw(reference: np.ndarray, path: np.ndarray, tolerance: float) -> float:
    """1 for the same way at any pace, and 1 / e for one that is `tolerance` away all along."""
    return float(np.exp(-warped_distance(reference, path) / (len(reference) * tolerance)))


def signed_rank_p(sim: np.ndarray, real: np.ndarray) -> float:
    """Wilcoxon's two-sided test of pairs (n,) and (n,)."""
    differences = np.round(sim - real, 9)  # Rounding errors would break the ties.
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0


def weighted_score(scores: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """The weights of the scores that are missing go to the others."""
    return float(np.average(list(scores.values()), weights=[weights[name] for name in scores]))


def remoteness(sim: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `real` (m, D): how far the nearest of `sim` (n, D) are, and which is the nearest. Both (m,).

    1 is as far as those of `sim` usually are from each other.
    """
    across, within = cdist(real, sim), np.sort(cdist(sim, sim), axis=1)[:, 1 : 1 + _NEIGHBOURS]
    usual = max(float(np.median(within.mean(axis=1))), 1e-12)
    return np.sort(across, axis=1)[:, :_NEIGHBOURS].mean(axis=1) / usual, across.argmin(axis=1)


def flattened(sim: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both as (..., 2): along the line between their means, and across it where they vary most.

    So the map cannot hide an offset, as the first principal components may.
    """
    both = np.vstack([sim, real]) - sim.mean(axis=0)
    offset = real.mean(axis=0) - sim.mean(axis=0)
    along = offset / max(float(np.linalg.norm(offset)), 1e-12)
    rest = both - np.outer(both @ along, along)
    across = np.linalg.svd(rest - rest.mean(axis=0), full_matrices=False)[2][0]
    points = both @ np.column_stack([along, across])
    return points[: len(sim)], points[len(sim) :]
