"""A coarse search, and then least squares, on the open-loop error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import norm

from perception.console import track
from perception.robot.identification.plant import TIMESTEP, Recording
from perception.robot.servo_file import Settings
from perception.robot.servos import HIDDEN

_POPULATION, _LEADERS, _GENERATIONS, _STRIDE, _CROSSOVER = 36, 6, 32, 0.7, 0.9
_NUDGE = 0.01  # Of the finite differences: wide enough to step over friction's corners.
_WIDEST_NUDGE = 0.5
_PRIOR = 3.0  # Standard deviation, in e-folds. It keeps the intervals finite where the logs say nothing.
_TOO_ALIKE, _TOO_WIDE = 0.97, 3.0
_RESIDUAL_COST = 0.2  # A weight of one torque limit costs as much as this share of the error that was there.
Errors = Callable[[np.ndarray], np.ndarray]
"""From candidates (C, P) to their residuals (C, M)."""


@dataclass(frozen=True)
class Fit:
    settings: Settings
    """(J,) each."""
    intervals: dict[str, np.ndarray]
    """(J, 2) for each fitted key. With 95% confidence they all hold at once, if the model is the right one."""
    warnings: list[str]


class _Space:
    """Coordinates (J, K) that are logarithmic for large values, and reach zero."""

    def __init__(self, recording: Recording) -> None:
        plant = self._plant = recording.plant
        torque, units, one = plant.stated["torque_limit"], plant.units, np.ones(len(plant.joints))
        boxes = {
            "gain": (0.1 * torque / units, np.maximum(50 * torque / units, 1.5 * plant.stated["gain"])),
            "torque_limit": (torque / 6, torque * 2),
            "damping": (0.01 * torque / units, 0.6 * torque / units),
            "armature": (2e-4 * torque / units, 0.04 * torque / units),
            "friction": (0.002 * torque, 0.15 * torque),
            "load_friction": (0.01 * one, 0.4 * one),
            "stiction": (0.1 * one, 1.5 * one),
            "delay": (TIMESTEP * one, 0.1 * one),
        }
        if not recording.enabled.all():
            boxes["free_damping"] = (0.001 * torque / units, 0.1 * torque / units)
        self.keys, (self._floor, top) = list(boxes), np.array(list(boxes.values())).transpose(1, 2, 0)
        self.box = np.arcsinh([np.ones_like(top), top / self._floor])
        least = [{"gain": 0.1, "torque_limit": 0.05, "armature": 0.05, "delay": 1}.get(key, 0) for key in self.keys]
        most = [{"load_friction": 2.4, "stiction": 4, "delay": 4}.get(key, 10) for key in self.keys]
        self.bounds = np.arcsinh([least * np.ones_like(top), most * top / self._floor])

    def settings(self, points: np.ndarray) -> Settings:
        """(..., J) each, for points (..., J, K)."""
        values = np.sinh(points) * self._floor
        fitted = {key: values[..., at] for at, key in enumerate(self.keys)}
        stated = self._plant.stated
        derivative = np.broadcast_to(stated["speed_gain"], fitted["gain"].shape)
        return {"speed_gain": derivative, "free_damping": fitted["damping"]} | fitted


def _search(recording: Recording, space: _Space, rng: np.random.Generator) -> np.ndarray:
    """(J, K) by differential evolution. A joint's error is mostly its own, so each joint keeps its own winners."""
    low, high = np.array([space.box[0] / 2, space.box[1] + 0.3]).clip(*space.bounds)
    points = trials = rng.uniform(space.box[0], space.box[1], (_POPULATION, *low.shape))
    costs = np.full(points.shape[:2], np.inf)
    for _ in track(range(_GENERATIONS), "Searching", _GENERATIONS):
        tried = np.square(recording.errors(recording.replay(space.settings(trials)))).mean(axis=1)
        points, costs = np.where((tried < costs)[..., None], trials, points), np.fmin(tried, costs)
        ranked = np.take_along_axis(points, costs.argsort(axis=0)[..., None], axis=0)
        leaders = ranked[rng.integers(_LEADERS, size=_POPULATION)]
        strides = _STRIDE * (leaders - points + rng.permutation(points) - rng.permutation(points))
        trials = points + strides * (rng.random(points.shape) < _CROSSOVER)
        trials = trials.clip((points + low) / 2, (points + high) / 2)
    return ranked[0]


def _slopes(errors: Errors, point: np.ndarray, bounds: np.ndarray, nudges: np.ndarray) -> np.ndarray:
    """(M, P) by central differences along each row of `nudges` (P, P), all in one batch."""
    above, below = ((point + side * nudges).clip(*bounds) for side in (1, -1))
    results = errors(np.vstack([above, below]))
    return np.linalg.lstsq(above - below, results[: len(point)] - results[len(point) :])[0].T


def _covariance(errors: Errors, point: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Sticking makes the errors rough, which passes for certainty. So the second slopes span the first's spread."""
    slopes = _slopes(errors, point, bounds, _NUDGE * np.eye(len(point)))
    _, steepness, axes = np.linalg.svd(slopes, full_matrices=False)
    slopes = _slopes(errors, point, bounds, axes * np.minimum(3 / steepness, _WIDEST_NUDGE)[:, None])
    return np.linalg.inv(slopes.T @ slopes)


def _polish(errors: Errors, start: np.ndarray, bounds: np.ndarray, nudge: float, evaluations: int) -> np.ndarray:
    return least_squares(
        lambda point: errors(point[None])[0],
        start.clip(bounds[0] + 1e-9, bounds[1] - 1e-9),
        lambda point: _slopes(errors, point, bounds, nudge * np.eye(len(point))),
        bounds,
        ftol=1e-4,
        xtol=1e-6,
        gtol=None,
        max_nfev=evaluations,
    ).x


def _noise(errors: np.ndarray) -> np.ndarray:
    """(J,) of errors (N, J): their deviation, raised for the number of steps over which they stay alike."""
    spectrum = np.abs(np.fft.rfft(errors, 2 * len(errors), axis=0)) ** 2
    covariance = np.fft.irfft(spectrum, axis=0)[: len(errors)] / len(errors)
    alike = covariance * np.logical_and.accumulate(covariance > 0, axis=0)
    return np.sqrt(2 * alike.sum(axis=0) - alike[0] + 1e-12)


def _warnings(joints: list[str], keys: list[str], covariance: np.ndarray, reach: np.ndarray) -> list[str]:
    deviations = np.sqrt(np.diag(covariance))
    alike = np.abs(covariance / deviations / deviations[:, None]).reshape(2 * (len(joints), len(keys))) > _TOO_ALIKE
    found = []
    for at, joint in enumerate(joints):
        together = alike[at, :, at].sum(axis=1) > 1
        loose = (2 * reach[at] > np.log(_TOO_WIDE)) & ~together
        for chosen, verdict in ((together, "cannot tell apart"), (loose, "do not pin down")):
            if chosen.any():
                found.append(f"{joint}: the logs {verdict} {', '.join(np.array(keys)[chosen])}.")
    return found


def fit_servos(recording: Recording, rng: np.random.Generator) -> Fit:
    space = _Space(recording)
    point, shape, bounds = _search(recording, space, rng).ravel(), space.box.shape[1:], space.bounds.reshape(2, -1)
    middle = space.box.mean(axis=0).ravel()

    def raw(points: np.ndarray) -> np.ndarray:
        return recording.errors(recording.replay(space.settings(points.reshape(-1, *shape))))

    def weighted(points: np.ndarray) -> np.ndarray:
        return np.hstack([(raw(points) / noise).reshape(len(points), -1), (points - middle) / _PRIOR])

    # The joints' weights follow their errors, which fall as the fit improves.
    for nudge in track((5 * _NUDGE, _NUDGE, _NUDGE / 3), "Refining", 3):
        noise = _noise(raw(point)[0])
        point = _polish(weighted, point, bounds, nudge, 15)
    noise = _noise(raw(point)[0])
    covariance = _covariance(weighted, point, bounds)
    reach, best = norm.isf(0.025 / point.size) * np.sqrt(np.diag(covariance)).reshape(shape), point.reshape(shape)
    ends = space.settings(np.array([(best - reach).clip(0), np.minimum(best + reach, space.bounds[1])]))
    warnings = _warnings(recording.plant.joints, space.keys, covariance, reach)
    return Fit(space.settings(best), {key: ends[key].T for key in space.keys}, warnings)


def fit_residual(recording: Recording, settings: Settings) -> np.ndarray:
    """The second layer (J, H) of each joint's residual network, fitted through the simulation."""
    shape = len(recording.plant.joints), HIDDEN.shape[1]

    def raw(points: np.ndarray) -> np.ndarray:
        each = {key: np.tile(value, (len(points), 1)) for key, value in settings.items()}
        return recording.errors(recording.replay(each, points.reshape(-1, *shape))).reshape(len(points), -1)

    start = np.zeros(np.prod(shape))
    cost = _RESIDUAL_COST * np.linalg.norm(raw(start[None]))
    bounds = np.array([start - 1, start + 1])
    return _polish(lambda it: np.hstack([raw(it), cost * it]), start, bounds, 0.002, 12).reshape(shape)
