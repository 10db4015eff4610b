"""Finds where an arm in ordinary use is not moving freely: against a stop, or resting on or pushing something."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perception.errors import require
from perception.formats.joint_logs import JointLog

_STILL_SECONDS = 0.3
_STILL_MOTION = np.radians(0.3)  # The most, over that time.
_BLOCKED_ERROR = np.radians(3)  # A still joint that is further from its command may be blocked, unless it sags so.
_SAG_FACTOR = 3  # Times a joint's median error at rest.
_STOP_BAND = np.radians(2)  # From the joint's furthest reading.
_STOP_PUSH = np.radians(1.5)  # How far beyond it the command must be.
_MIN_ROWS_AT_STOP = 30
_MIN_STRETCH_MOTION = np.radians(5)  # Of some joint.


def _is_still(log: JointLog) -> np.ndarray:
    """(T, J) bool: whether the joint and its command have both stood still for a while."""
    earlier = np.searchsorted(log.time, log.time - _STILL_SECONDS)
    has_history = (log.time >= _STILL_SECONDS)[:, None]
    joint_is_still = np.abs(log.position - log.position[earlier]) < _STILL_MOTION
    return has_history & joint_is_still & (np.abs(log.command - log.command[earlier]) < _STILL_MOTION)


def find_stops(logs: Sequence[JointLog]) -> np.ndarray:
    """(2, J) the lowest and the highest position of each joint, or infinity where no command met a stop.

    A leader arm often folds further than its follower, which then waits at its stop.
    """
    positions = np.vstack([log.position for log in logs])
    errors = np.vstack([log.command - log.position for log in logs])
    is_still = np.vstack([_is_still(log) for log in logs])
    stops = np.outer([-np.inf, np.inf], np.ones(positions.shape[1]))
    for side, sign in enumerate((-1, 1)):
        is_furthest = sign * positions > (sign * positions).max(axis=0) - _STOP_BAND
        is_pushing = is_still & is_furthest & (sign * errors > _STOP_PUSH)
        for joint in np.flatnonzero(is_pushing.sum(axis=0) >= _MIN_ROWS_AT_STOP):
            stops[side, joint] = np.median(positions[is_pushing[:, joint], joint])
    return stops


def blocked_rows(logs: Sequence[JointLog], stops: np.ndarray) -> list[np.ndarray]:
    """For each log, (T,) bool: whether any joint is commanded beyond its stop, or stands far from its command."""
    errors = [np.abs(log.command - log.position) for log in logs]
    stills = [_is_still(log) for log in logs]
    errors_at_rest = np.ma.masked_array(np.vstack(errors), ~np.vstack(stills))
    thresholds = np.maximum(_BLOCKED_ERROR, _SAG_FACTOR * np.ma.median(errors_at_rest, axis=0).filled(0))
    return [
        ((is_still & (error > thresholds)) | (log.command < stops[0]) | (log.command > stops[1])).any(axis=1)
        for log, error, is_still in zip(logs, errors, stills, strict=True)
    ]


def free_stretches(logs: Sequence[JointLog], stops: np.ndarray, seconds: float, count: int) -> list[JointLog]:
    """Up to `count` stretches of free motion, spread evenly over the logs. None is shorter than `seconds`."""
    stretches = []
    for log, is_blocked in zip(logs, blocked_rows(logs, stops), strict=True):
        start = 0
        while (end := int(np.searchsorted(log.time, log.time[start] + seconds)) + 1) <= len(log.time):
            rows = slice(start, end)
            if is_blocked[rows].any() or np.ptp(log.position[rows], axis=0).max() < _MIN_STRETCH_MOTION:
                start += max(1, (end - start) // 8)
                continue
            columns = {name: getattr(log, name)[rows] for name in ("command", "position", "enabled")}
            name = f"{log.name}, from {log.time[start]:.1f} s"
            stretches.append(replace(log, name=name, time=log.time[rows] - log.time[start], **columns))
            start = end - 1
    require(stretches, f"The arm never moves freely for {seconds:g} s in these episodes. Record some in which it does.")
    chosen = np.linspace(0, len(stretches) - 1, min(count, len(stretches))).round().astype(int)
    return [stretches[index] for index in chosen]
