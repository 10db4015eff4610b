"""A coarse search, and then least squares, on the open-loop error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import norm

from perception.console import track
from perception.robot.model.servo_file import Settings
from perception.robot.sim.servos import HIDDEN
from perception.robot.sysid.local_minima import descend
from perception.robot.sysid.plant import TIMESTEP, Recording

_POPULATION, _LEADERS, _GENERATIONS, _STRIDE, _CROSSOVER = 36, 6, 32, 0.7, 0.9
_NUDGE = 0.01  # Of the finite differences: wide enough to step over friction's corners.
# In timesteps. Less delay and more inertia look alike, and along that trade the errors have many shallow minima.
_OTHER_DELAYS, _NEAR_DELAYS = (0, -1, -0.5, 0.5, 1), (-0.3, -0.15, 0.15, 0.3)
_PRIOR = 3.0  # Standard deviation, in e-folds. It keeps the intervals finite where the logs say nothing.
_TOO_ALIKE, _TOO_WIDE = 0.97, 3.0
_RESIDUAL_COST = 0.2  # A weight of one torque limit costs as much as this share of the error that was there.
Errors = Callable[[np.ndarray], np.ndarray]
"""From candidates (C, P) to their residuals (C, M)."""


@dataclass(frozen=True)
class ServoFit:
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
            "kp": (0.1 * torque / units, np.maximum(50 * torque / units, 1.5 * plant.stated["kp"])),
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
        least = [{"kp": 0.1, "torque_limit": 0.05, "armature": 0.05, "delay": 1}.get(key, 0) for key in self.keys]
        most = [{"load_friction": 2.4, "stiction": 4, "delay": 4}.get(key, 10) for key in self.keys]
        self.bounds = np.arcsinh([least * np.ones_like(top), most * top / self._floor])

    def delayed(self, point: np.ndarray, timesteps: Sequence[float]) -> np.ndarray:
        """(C, J, K) copies of a point (J, K), each with that much more delay."""
        points, at = np.tile(point, (len(timesteps), 1, 1)), self.keys.index("delay")
        points[..., at] = np.arcsinh(np.add.outer(timesteps, np.sinh(point[:, at])))
        return points

    def settings(self, points: np.ndarray) -> Settings:
        """(..., J) each, for points (..., J, K)."""
        values = np.sinh(points) * self._floor
        fitted = {key: values[..., at] for at, key in enumerate(self.keys)}
        stated = self._plant.stated
        derivative = np.broadcast_to(stated["kd"], fitted["kp"].shape)
        return {"kd": derivative, "free_damping": fitted["damping"]} | fitted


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


def _slopes(errors: Errors, point: np.ndarray, bounds: np.ndarray, nudge: float) -> np.ndarray:
    """(M, P) by central differences, all in one batch."""
    above, below = ((point + side * nudge * np.eye(len(point))).clip(*bounds) for side in (1, -1))
    results = errors(np.vstack([above, below]))
    return (results[: len(point)] - results[len(point) :]).T / np.diag(above - below)


def _polish(errors: Errors, start: np.ndarray, bounds: np.ndarray, nudge: float, evaluations: int) -> np.ndarray:
    return least_squares(
        lambda point: errors(point[None])[0],
        start.clip(bounds[0] + 1e-9, bounds[1] - 1e-9),
        lambda point: _slopes(errors, point, bounds, nudge),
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


def _warnings(joints: list[str], keys: list[str], covariances: np.ndarray, widths: np.ndarray) -> list[str]:
    found = []
    for joint, covariance, width in zip(joints, covariances, widths, strict=True):
        deviations = np.sqrt(np.diag(covariance))
        together = (np.abs(covariance / deviations / deviations[:, None]) > _TOO_ALIKE).sum(axis=1) > 1
        loose = (width > np.log(_TOO_WIDE)) & ~together
        for chosen, verdict in ((together, "cannot tell apart"), (loose, "do not pin down")):
            if chosen.any():
                found.append(f"{joint}: the logs {verdict} {', '.join(np.array(keys)[chosen])}.")
    return found


def fit_servos(recording: Recording, rng: np.random.Generator) -> ServoFit:
    space = _Space(recording)
    point, middle, delay = _search(recording, space, rng), space.box.mean(axis=0), space.keys.index("delay")

    def raw(points: np.ndarray) -> np.ndarray:
        return recording.errors(recording.replay(space.settings(points.reshape(-1, *middle.shape))))

    def by_joint(points: np.ndarray) -> np.ndarray:
        errors = (raw(points) / noise).mT.reshape(*points.shape[:-1], -1)
        return np.concatenate([errors, (points - middle) / _PRIOR], axis=-1)

    def together(points: np.ndarray) -> np.ndarray:
        return by_joint(points.reshape(-1, *middle.shape)).reshape(len(points), -1)

    # The joints' weights follow their errors, which fall as the fit improves.
    for nudge in track((5 * _NUDGE, _NUDGE), "Refining", 2):
        noise = _noise(raw(point)[0])
        point = _polish(together, point.ravel(), space.bounds.reshape(2, -1), nudge, 15).reshape(middle.shape)
    noise = _noise(raw(point)[0])
    valleys = descend(by_joint, space.delayed(point, _OTHER_DELAYS), space.bounds, delay, 3, 9)
    valleys += descend(by_joint, space.delayed(valleys.best()[0], _NEAR_DELAYS), space.bounds, delay, 7, 0)
    (best, covariances), extent = valleys.best(), valleys.extent(norm.isf(0.025 / point.size))
    ends = space.settings(extent.clip(0, space.bounds[1]))
    warnings = _warnings(recording.plant.joints, space.keys, covariances, extent[1] - extent[0])
    return ServoFit(space.settings(best), {key: ends[key].T for key in space.keys}, warnings)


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
