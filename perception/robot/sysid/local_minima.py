"""Levenberg-Marquardt from several starts at once.

Near a good fit, a joint's errors depend only on its own settings. So each joint is a problem of its own, and one
replay serves all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from perception.console import track

JointResiduals = Callable[[np.ndarray], np.ndarray]
"""From points (..., J, K) to each joint's residuals (..., J, M), in standard deviations."""

_DAMPINGS = np.array([0, 10, 100, 2000])  # Every step tries them all.
_HESSIAN_RIDGE = 1e-3
_FREEZING_STIFFNESS = 1e9
# Static friction makes the residuals rough at small scales, so finite differences span this many standard deviations.
_DIFFERENCE_DEVIATIONS = 3
_FIRST_DIFFERENCE_STEP = 0.01
_MAX_DIFFERENCE_STEP = 0.3


@dataclass(frozen=True)
class LocalMinima:
    """Where each of C starts ended."""

    points: np.ndarray
    """(C, J, K)"""
    costs: np.ndarray
    """(C, J) sums of squared residuals."""
    covariances: np.ndarray
    """(C, J, K, K) the inverses of the Gauss-Newton Hessians."""

    def joined_with(self, other: "LocalMinima") -> "LocalMinima":
        return LocalMinima(
            np.concatenate([self.points, other.points]),
            np.concatenate([self.costs, other.costs]),
            np.concatenate([self.covariances, other.covariances]),
        )

    def best(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each joint's point (J, K) of lowest cost, and the covariance (J, K, K) there."""
        starts = self.costs.argmin(axis=0)
        joints = np.arange(self.costs.shape[1])
        return self.points[starts, joints], self.covariances[starts, joints]

    def confidence_region(self, num_deviations: float) -> np.ndarray:
        """Returns the low and high ends (2, J, K) of all points whose cost is within `num_deviations`^2 of the best.

        The cost is taken to be quadratic about each minimum, and the region spans every minimum that is low enough.
        """
        spare_cost = (num_deviations**2 - self.costs + self.costs.min(axis=0))[..., None]
        variances = self.covariances.diagonal(axis1=-2, axis2=-1)
        half_widths = np.where(spare_cost > 0, np.sqrt(np.abs(spare_cost) * variances), -np.inf)
        low = (self.points - half_widths).min(axis=0)
        high = (self.points + half_widths).max(axis=0)
        return np.array([low, high])


def find_local_minima(
    residuals_at: JointResiduals,
    starts: np.ndarray,
    bounds: np.ndarray,
    frozen_index: int,
    frozen_steps: int,
    free_steps: int,
) -> LocalMinima:
    """Descends from `starts` (C, J, K), within the low and high `bounds` (2, ...).

    The coordinate `frozen_index` stays at its start for the first `frozen_steps`, while the others adapt to it.
    """
    points = starts.clip(*bounds)
    identity = np.eye(starts.shape[-1])
    first_hessian = identity * (_DIFFERENCE_DEVIATIONS / _FIRST_DIFFERENCE_STEP) ** 2
    hessians = np.tile(first_hessian, (*starts.shape[:2], 1, 1))
    freezing = np.diag(_FREEZING_STIFFNESS * identity[frozen_index])
    num_steps = frozen_steps + free_steps
    for step in track(range(num_steps), "Trying other fits", num_steps):
        jacobians = _transposed_jacobians(residuals_at, points, _difference_steps(hessians), bounds)
        hessians = jacobians @ jacobians.mT + _HESSIAN_RIDGE * identity
        step_hessians = hessians + freezing if step < frozen_steps else hessians
        points = _best_step(residuals_at, points, jacobians, step_hessians, bounds)
    return LocalMinima(points, _costs(residuals_at(points)), np.linalg.inv(hessians))


def _costs(residuals: np.ndarray) -> np.ndarray:
    return np.square(residuals).sum(axis=-1)


def _difference_steps(hessians: np.ndarray) -> np.ndarray:
    """Returns K steps (K, C, J, K) for finite differences, along the eigenvectors of the Hessians (C, J, K, K)."""
    eigenvalues, eigenvectors = np.linalg.eigh(hessians)
    lengths = np.minimum(_DIFFERENCE_DEVIATIONS / np.sqrt(eigenvalues), _MAX_DIFFERENCE_STEP)
    return np.moveaxis(eigenvectors * lengths[..., None, :], -1, 0)


def _transposed_jacobians(
    residuals_at: JointResiduals, points: np.ndarray, steps: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Returns the derivatives (C, J, K, M) at the points (C, J, K), by central differences over the `steps`."""
    probes = np.array([points + steps, points - steps]).clip(*bounds)
    residuals = residuals_at(probes)
    point_changes = np.moveaxis(probes[0] - probes[1], 0, -2)
    residual_changes = np.moveaxis(residuals[0] - residuals[1], 0, -2)
    return np.linalg.pinv(point_changes) @ residual_changes


def _best_step(
    residuals_at: JointResiduals, points: np.ndarray, jacobians: np.ndarray, hessians: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Tries a step with each damping, and returns each joint's best result (C, J, K), which may be where it was."""
    identity = np.eye(points.shape[-1])

    def damped_steps(origins: np.ndarray, residuals: np.ndarray, dampings: np.ndarray) -> np.ndarray:
        damped_hessians = hessians + dampings.reshape(-1, 1, 1, 1, 1) * identity
        steps = np.linalg.solve(damped_hessians, jacobians @ residuals[..., None])
        return (origins - steps[..., 0]).clip(*bounds)

    residuals = residuals_at(points)
    stepped = damped_steps(points, residuals, _DAMPINGS)
    stepped_residuals = residuals_at(stepped)
    # The cost's troughs are curved, so a straight step climbs their side. A short second step comes back down.
    corrected = damped_steps(stepped, stepped_residuals, _DAMPINGS[-1:])
    corrected_residuals = residuals_at(corrected)

    trials = np.concatenate([points[None], stepped, corrected])
    costs = np.concatenate([_costs(residuals)[None], _costs(stepped_residuals), _costs(corrected_residuals)])
    best = costs.argmin(axis=0)
    return np.take_along_axis(trials, best[None, ..., None], axis=0)[0]
