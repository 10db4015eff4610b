"""Fits servo settings by minimizing the open-loop error: differential evolution first, and then least squares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import norm

from perception.console import track
from perception.robot.model.servo_file import ServoSettings
from perception.robot.sim.servos import RESIDUAL_HIDDEN_WEIGHTS
from perception.robot.sysid.local_minima import LocalMinima, find_local_minima
from perception.robot.sysid.plant import Recording
from perception.robot.sysid.search_space import SearchSpace

# Differential evolution.
_POPULATION_SIZE = 36
_NUM_ELITES = 6
_NUM_GENERATIONS = 32
_DIFFERENTIAL_WEIGHT = 0.7
_CROSSOVER_PROB = 0.9

# Least squares.
_DIFFERENCE_STEPS = (0.05, 0.01)  # Of the finite differences in each pass: wide enough to step over friction's corners.
_MAX_EVALUATIONS = 15  # Of each pass.
_PRIOR_STD = 3.0  # In e-folds. The prior keeps the intervals finite where the logs say nothing.

# Less delay and more inertia look alike, and along that trade the error has many shallow minima. So the fit is
# restarted with so many more timesteps of delay: coarsely at first, and then finely around the best.
_COARSE_DELAY_SHIFTS = (0, -1, -0.5, 0.5, 1)
_FINE_DELAY_SHIFTS = (-0.3, -0.15, 0.15, 0.3)

# Warnings.
_MAX_CORRELATION = 0.97  # Between two settings of one joint.
_MAX_INTERVAL_RATIO = 3.0  # Between the two ends of a setting's interval.

# The residual network.
_RESIDUAL_WEIGHT_PENALTY = 0.2  # A weight of one torque limit costs as much as this fraction of the error without it.
_RESIDUAL_DIFFERENCE_STEP = 0.002
_RESIDUAL_MAX_EVALUATIONS = 12

# The joints' offsets.
_OFFSET_PRIOR_STD = np.radians(5)
_OFFSET_DIFFERENCE_STEP = 0.3  # In standard deviations of the priors, as are the next.
_MAX_OFFSET_DEVIATIONS = 4
_KP_PRIOR_STD = 0.2  # In e-folds.

_BatchResiduals = Callable[[np.ndarray], np.ndarray]
"""From C flat parameter vectors (C, P) to their residuals (C, M)."""


@dataclass(frozen=True)
class ServoFit:
    """The fitted servos of a plant's J joints."""

    settings: ServoSettings
    """(J,) each."""
    intervals: dict[str, np.ndarray]
    """(J, 2) for each fitted setting. With 95% confidence they all hold at once, if the model is the right one."""
    warnings: list[str]
    """Which settings the logs do not determine."""


class JointOffsets(NamedTuple):
    applied: np.ndarray
    """(J,) what to add to a reading. It is 0 for a joint whose interval includes 0."""
    intervals: np.ndarray
    """(J, 2)"""


class _Objective:
    """The residuals of a replay, in standard deviations of each joint's noise, followed by those of a weak prior.

    The noise is estimated from the errors at `point` (J, K).
    """

    def __init__(self, recording: Recording, space: SearchSpace, point: np.ndarray) -> None:
        self._recording = recording
        self._space = space
        self._prior_mean = space.plausible.mean(axis=0)
        self._noise = _effective_noise(self._replay_errors(point)[0])

    def _replay_errors(self, points: np.ndarray) -> np.ndarray:
        """Returns errors (C, N, J) for points (..., J, K), whose leading axes are flattened into C."""
        settings = self._space.settings(points.reshape(-1, *self._prior_mean.shape))
        return self._recording.errors(self._recording.replay(settings))

    def residuals_by_joint(self, points: np.ndarray) -> np.ndarray:
        """Returns residuals (..., J, M) for points (..., J, K)."""
        whitened = self._replay_errors(points) / self._noise
        data_residuals = whitened.mT.reshape(*points.shape[:-1], -1)
        prior_residuals = (points - self._prior_mean) / _PRIOR_STD
        return np.concatenate([data_residuals, prior_residuals], axis=-1)

    def flat_residuals(self, flat_points: np.ndarray) -> np.ndarray:
        """Returns residuals (C, J * M) for points (C, J * K)."""
        points = flat_points.reshape(-1, *self._prior_mean.shape)
        return self.residuals_by_joint(points).reshape(len(points), -1)


def fit_servos(recording: Recording, rng: np.random.Generator) -> ServoFit:
    """Fits every joint's servo settings, with intervals that span all the local minima which fit about as well."""
    space = SearchSpace(recording)
    point = _differential_evolution(recording, space, rng)

    # Each joint is weighted by its errors, which fall as the fit improves. So each pass has a new objective.
    flat_bounds = space.bounds.reshape(2, -1)
    for step in track(_DIFFERENCE_STEPS, "Refining", len(_DIFFERENCE_STEPS)):
        objective = _Objective(recording, space, point)
        flat_point = _minimize(objective.flat_residuals, point.ravel(), flat_bounds, step, _MAX_EVALUATIONS)
        point = flat_point.reshape(point.shape)

    minima = _restart_at_other_delays(_Objective(recording, space, point), space, point)
    best_point, covariances = minima.best()
    num_deviations = norm.isf(0.025 / point.size)  # Two-sided 95%, with Bonferroni's correction.
    region = minima.confidence_region(num_deviations)
    interval_ends = space.settings(region.clip(0, space.bounds[1]))
    return ServoFit(
        settings=space.settings(best_point),
        intervals={key: interval_ends[key].T for key in space.keys},
        warnings=_identifiability_warnings(recording.plant.joints, space.keys, covariances, region[1] - region[0]),
    )


def fit_offsets(recording: Recording, fit: ServoFit) -> tuple[ServoFit, JointOffsets]:
    """Fits the joints' zeros, which show only in how gravity loads the arm.

    A softer servo sags as a longer lever would, so each gain is fitted again with them.
    """
    num_joints = len(recording.plant.joints)
    prior_stds = np.repeat([_OFFSET_PRIOR_STD, _KP_PRIOR_STD], num_joints)

    def replay_errors(points: np.ndarray) -> np.ndarray:
        offsets, log_gains = np.split(points * prior_stds, 2, axis=1)
        settings = {key: np.tile(values, (len(points), 1)) for key, values in fit.settings.items()}
        settings["kp"] = settings["kp"] * np.exp(log_gains)
        return recording.errors(recording.replay(settings, offsets=offsets))

    start = np.zeros(2 * num_joints)

    def weighted_residuals(noise: np.ndarray, points: np.ndarray) -> np.ndarray:
        return np.hstack([(replay_errors(points) / noise).reshape(len(points), -1), points])

    bounds = np.array([start - _MAX_OFFSET_DEVIATIONS, start + _MAX_OFFSET_DEVIATIONS])
    point = start
    for _ in range(2):  # In the first pass, the offsets' own errors pass for noise.
        residuals = partial(weighted_residuals, _effective_noise(replay_errors(point[None])[0]))
        point = _minimize(residuals, point, bounds, _OFFSET_DIFFERENCE_STEP, _MAX_EVALUATIONS)
    jacobian = _jacobian(residuals, point, bounds, _OFFSET_DIFFERENCE_STEP)
    deviations = np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian))) * prior_stds
    offsets, log_gains = np.split(point * prior_stds, 2)
    half_widths = norm.isf(0.025 / num_joints) * deviations[:num_joints]
    is_significant = np.abs(offsets) > half_widths
    if is_significant.any():
        gains = np.exp(log_gains)
        settings = fit.settings | {"kp": fit.settings["kp"] * gains}
        fit = replace(fit, settings=settings, intervals=fit.intervals | {"kp": fit.intervals["kp"] * gains[:, None]})
    return fit, JointOffsets(offsets * is_significant, np.column_stack([offsets - half_widths, offsets + half_widths]))


def fit_residual(recording: Recording, settings: ServoSettings) -> np.ndarray:
    """Fits the output weights (J, H) of each joint's residual network through the simulation, with a ridge penalty."""
    shape = (len(recording.plant.joints), RESIDUAL_HIDDEN_WEIGHTS.shape[1])

    def replay_errors(weights: np.ndarray) -> np.ndarray:
        num_candidates = len(weights)
        candidate_settings = {key: np.tile(values, (num_candidates, 1)) for key, values in settings.items()}
        positions = recording.replay(candidate_settings, weights.reshape(-1, *shape))
        return recording.errors(positions).reshape(num_candidates, -1)

    start = np.zeros(np.prod(shape))
    penalty = _RESIDUAL_WEIGHT_PENALTY * np.linalg.norm(replay_errors(start[None]))

    def residuals(weights: np.ndarray) -> np.ndarray:
        return np.hstack([replay_errors(weights), penalty * weights])

    bounds = np.array([start - 1, start + 1])
    return _minimize(residuals, start, bounds, _RESIDUAL_DIFFERENCE_STEP, _RESIDUAL_MAX_EVALUATIONS).reshape(shape)


def _differential_evolution(recording: Recording, space: SearchSpace, rng: np.random.Generator) -> np.ndarray:
    """Returns the best point (J, K) of a current-to-pbest search.

    A joint's error depends mostly on its own settings, so selection is done for each joint separately.
    """
    plausible_low, plausible_high = space.plausible
    low = (plausible_low / 2).clip(*space.bounds)
    high = (plausible_high + 0.3).clip(*space.bounds)
    trials = rng.uniform(plausible_low, plausible_high, (_POPULATION_SIZE, *low.shape))
    population = trials
    costs = np.full(population.shape[:2], np.inf)
    for _ in track(range(_NUM_GENERATIONS), "Searching", _NUM_GENERATIONS):
        errors = recording.errors(recording.replay(space.settings(trials)))
        trial_costs = np.square(errors).mean(axis=1)
        population = np.where((trial_costs < costs)[..., None], trials, population)
        costs = np.fmin(trial_costs, costs)
        ranked = np.take_along_axis(population, costs.argsort(axis=0)[..., None], axis=0)

        elites = ranked[rng.integers(_NUM_ELITES, size=_POPULATION_SIZE)]
        first_donors = rng.permutation(population)
        second_donors = rng.permutation(population)
        mutations = _DIFFERENTIAL_WEIGHT * (elites - population + first_donors - second_donors)
        crosses_over = rng.random(population.shape) < _CROSSOVER_PROB
        trials = population + mutations * crosses_over
        trials = trials.clip((population + low) / 2, (population + high) / 2)  # At most half way to a limit.
    return ranked[0]


def _minimize(
    residuals: _BatchResiduals, start: np.ndarray, bounds: np.ndarray, difference_step: float, max_evaluations: int
) -> np.ndarray:
    """Returns the point (P,) within the bounds (2, P) with the least sum of squares, near `start`."""
    result = least_squares(
        fun=lambda point: residuals(point[None])[0],
        x0=start.clip(bounds[0] + 1e-9, bounds[1] - 1e-9),
        jac=lambda point: _jacobian(residuals, point, bounds, difference_step),
        bounds=bounds,
        ftol=1e-4,
        xtol=1e-6,
        gtol=None,
        max_nfev=max_evaluations,
    )
    return result.x


def _jacobian(residuals: _BatchResiduals, point: np.ndarray, bounds: np.ndarray, step: float) -> np.ndarray:
    """Returns the Jacobian (M, P) by central differences, which are all simulated in one batch."""
    steps = step * np.eye(len(point))
    above = (point + steps).clip(*bounds)
    below = (point - steps).clip(*bounds)
    residuals_above, residuals_below = np.split(residuals(np.vstack([above, below])), 2)
    return (residuals_above - residuals_below).T / np.diag(above - below)


def _restart_at_other_delays(objective: _Objective, space: SearchSpace, point: np.ndarray) -> LocalMinima:
    residuals = objective.residuals_by_joint
    starts = space.with_extra_delays(point, _COARSE_DELAY_SHIFTS)
    coarse = find_local_minima(residuals, starts, space.bounds, space.delay_index, frozen_steps=3, free_steps=9)
    best_point, _ = coarse.best()
    starts = space.with_extra_delays(best_point, _FINE_DELAY_SHIFTS)
    fine = find_local_minima(residuals, starts, space.bounds, space.delay_index, frozen_steps=7, free_steps=0)
    return coarse.joined_with(fine)


def _effective_noise(errors: np.ndarray) -> np.ndarray:
    """Returns the standard deviation (J,) of errors (N, J), raised by the root of their autocorrelation time.

    The autocovariance is summed up to the first lag at which it is not positive.
    """
    num_rows = len(errors)
    power_spectrum = np.abs(np.fft.rfft(errors, 2 * num_rows, axis=0)) ** 2
    autocovariance = np.fft.irfft(power_spectrum, axis=0)[:num_rows] / num_rows
    truncated = autocovariance * np.logical_and.accumulate(autocovariance > 0, axis=0)
    return np.sqrt(2 * truncated.sum(axis=0) - truncated[0] + 1e-12)


def _identifiability_warnings(
    joints: list[str], keys: list[str], covariances: np.ndarray, interval_widths: np.ndarray
) -> list[str]:
    """Names the settings that are confounded, by their covariances (J, K, K), or have wide intervals (J, K)."""
    names = np.array(keys)
    warnings = []
    for joint, covariance, widths in zip(joints, covariances, interval_widths, strict=True):
        deviations = np.sqrt(np.diag(covariance))
        correlations = np.abs(covariance / deviations / deviations[:, None])
        is_confounded = (correlations > _MAX_CORRELATION).sum(axis=1) > 1  # Each correlates with itself.
        is_undetermined = (widths > np.log(_MAX_INTERVAL_RATIO)) & ~is_confounded
        if is_confounded.any():
            warnings.append(f"{joint}: the logs cannot tell apart {', '.join(names[is_confounded])}.")
        if is_undetermined.any():
            warnings.append(f"{joint}: the logs do not pin down {', '.join(names[is_undetermined])}.")
    return warnings
