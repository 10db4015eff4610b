"""Least squares from several starts. Near a good fit a joint's errors are its own, so one replay serves them all."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

import numpy as np

from perception.console import track

JointErrors = Callable[[np.ndarray], np.ndarray]
"""From candidates (..., J, K) to each joint's residuals (..., J, M), in standard deviations."""
_DAMPINGS = np.array([0, 10, 100, 2000])
_FIRST_NUDGE, _WIDEST_NUDGE = 0.01, 0.3


@dataclass(frozen=True)
class LocalMinima:
    """Where each of C starts ended."""

    points: np.ndarray
    """(C, J, K)"""
    costs: np.ndarray
    """(C, J) sums of squares."""
    covariances: np.ndarray
    """(C, J, K, K) from the slopes there."""

    def __add__(self, other: "LocalMinima") -> "LocalMinima":
        return LocalMinima(*map(np.concatenate, zip(astuple(self), astuple(other), strict=True)))

    def best(self) -> tuple[np.ndarray, np.ndarray]:
        """Each joint's point (J, K) and covariance (J, K, K)."""
        chosen = self.costs.argmin(axis=0), np.arange(self.costs.shape[1])
        return self.points[chosen], self.covariances[chosen]

    def extent(self, deviations: float) -> np.ndarray:
        """(2, J, K) the ends of all that fits within `deviations` of the best, in any of the valleys."""
        room = (deviations**2 - self.costs + self.costs.min(axis=0))[..., None]
        reach = np.sqrt(np.abs(room) * self.covariances.diagonal(axis1=-2, axis2=-1))
        reach = np.where(room > 0, reach, -np.inf)
        return np.array([(self.points - reach).min(axis=0), (self.points + reach).max(axis=0)])


def _nudges(curvature: np.ndarray) -> np.ndarray:
    """(K, C, J, K) along the axes, each by three deviations: sticking makes the errors rough over less."""
    steepness, axes = np.linalg.eigh(curvature)
    return np.moveaxis(axes * np.minimum(3 / np.sqrt(steepness), _WIDEST_NUDGE)[..., None, :], -1, 0)


def _slopes(errors: JointErrors, points: np.ndarray, nudges: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """(C, J, K, M)"""
    sides = np.array([points + nudges, points - nudges]).clip(*bounds)
    run, rise = (np.moveaxis(it[0] - it[1], 0, -2) for it in (sides, errors(sides)))
    return np.linalg.pinv(run) @ rise


def descend(
    errors: JointErrors, starts: np.ndarray, bounds: np.ndarray, held: int, held_steps: int, free_steps: int
) -> LocalMinima:
    """From `starts` (C, J, K). Coordinate `held` stays for the first steps, while the others adapt to it."""
    points, identity = starts.clip(*bounds), np.eye(starts.shape[-1])
    curvature = np.tile(identity * (3 / _FIRST_NUDGE) ** 2, (*starts.shape[:2], 1, 1))
    for step in track(range(held_steps + free_steps), "Trying other fits", held_steps + free_steps):
        slopes = _slopes(errors, points, _nudges(curvature), bounds)
        curvature = slopes @ slopes.mT + 1e-3 * identity
        stiff = curvature + np.diag(1e9 * identity[held] * (step < held_steps))
        residuals = errors(points)
        trials, costs = [points[None]], [np.square(residuals).sum(axis=-1)[None]]
        # The valleys are curved, so a long step is followed by a short one, back to the floor.
        for dampings in (_DAMPINGS, _DAMPINGS[-1:]):
            moves = np.linalg.solve(stiff + dampings.reshape(-1, 1, 1, 1, 1) * identity, slopes @ residuals[..., None])
            trials.append((trials[-1] - moves[..., 0]).clip(*bounds))
            residuals = errors(trials[-1])
            costs.append(np.square(residuals).sum(axis=-1))
        best = np.concatenate(costs).argmin(axis=0)
        points = np.take_along_axis(np.concatenate(trials), best[None, ..., None], axis=0)[0]
    return LocalMinima(points, np.square(errors(points)).sum(axis=-1), np.linalg.inv(curvature))
