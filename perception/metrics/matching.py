"""Counts an image's correct poses as bop_toolkit does: they are matched anew for each kind of error and threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.metrics.pose_errors import add_error, mspd_error, mssd_error

_ADD_THRESHOLD = 0.1  # Diameters.
_MSSD_THRESHOLDS = np.linspace(0.05, 0.5, 10)  # Diameters.
_MSPD_THRESHOLDS = np.linspace(5, 50, 10)  # Pixels of an image that is 640 wide.


class CorrectCounts(NamedTuple):
    """How many targets have a correct estimate by each kind of error, averaged over its thresholds."""

    add: float
    mssd: float
    mspd: float


def count_matches(errors: np.ndarray, threshold: float) -> int:
    """Each estimate in turn takes the free target with the lowest error, if that is below the threshold.

    `errors` is (estimates, targets), with the most confident estimate first.
    """
    is_free = np.ones(errors.shape[1], bool)
    for row in errors:
        candidates = np.where(is_free, row, np.inf)
        if candidates.min(initial=np.inf) < threshold:
            is_free[candidates.argmin()] = False
    return int((~is_free).sum())


def count_correct(
    estimates: Sequence[np.ndarray], truths: Sequence[np.ndarray], part: Part, camera: Camera
) -> CorrectCounts:
    """Scores the poses (4, 4) of one part in one image. Only as many estimates count as there are true poses."""
    estimates = estimates[: len(truths)]
    mssd = np.empty((len(estimates), len(truths)))
    mspd = np.empty_like(mssd)
    for row, column in np.ndindex(mssd.shape):
        mssd[row, column] = mssd_error(estimates[row], truths[column], part, limit=_MSSD_THRESHOLDS[-1])
        mspd[row, column] = mspd_error(estimates[row], truths[column], part, camera, limit=_MSPD_THRESHOLDS[-1])
    return CorrectCounts(
        add=count_correct_by_add(estimates, truths, part),
        mssd=float(np.mean([count_matches(mssd, threshold) for threshold in _MSSD_THRESHOLDS])),
        mspd=float(np.mean([count_matches(mspd, threshold) for threshold in _MSPD_THRESHOLDS])),
    )


def count_correct_by_add(estimates: Sequence[np.ndarray], truths: Sequence[np.ndarray], part: Part) -> int:
    """Counts the estimates, of all that are given, that match a true pose by ADD(-S)."""
    errors = np.empty((len(estimates), len(truths)))
    for row, column in np.ndindex(errors.shape):
        errors[row, column] = add_error(estimates[row], truths[column], part, limit=_ADD_THRESHOLD)
    return count_matches(errors, _ADD_THRESHOLD)
