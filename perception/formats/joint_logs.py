"""Reads and writes joint logs: CSV files of the commanded and the measured positions of servos."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import visible_entries, write_bytes
from perception.formats.joint_log_columns import EXPECTED_COLUMNS, TIME, UNNAMED, ColumnKey, read_columns

_SUFFIXES = (".csv", ".tsv")
_MIN_ROWS = 20
_MAX_INTERVAL = 0.25  # Seconds between rows, as a median.
_MAX_DURATION = 3600  # Seconds.


@dataclass(frozen=True)
class JointLog:
    """One recording of J joints at T times, with its gaps filled."""

    name: str
    """The file's name, without its suffix."""
    joints: list[str]
    """Their names, in alphabetical order."""
    time: np.ndarray
    """(T,) seconds from the first row. It never goes back."""
    command: np.ndarray
    """(T, J) target positions, in radians or in metres for a sliding joint. Each holds until the next."""
    position: np.ndarray
    """(T, J) measured positions, in the same units."""
    enabled: np.ndarray
    """(T, J) bool: whether the torque was on."""


def read_joint_log(path: Path, to_play: bool = False) -> JointLog:
    """Reads one log. One that is `to_play` on a robot needs no positions: its commands take their place."""
    all_columns, line_numbers = read_columns(path)
    require(TIME in all_columns, f"{path} has no time in seconds. Its columns must be {EXPECTED_COLUMNS}.")
    joints = sorted(key.joint for key in all_columns if key.quantity == "command")
    require(joints, f"{path} has no command. Its columns must be {EXPECTED_COLUMNS}.")

    has_time = ~np.isnan(all_columns[TIME])
    time = all_columns[TIME][has_time]
    _check_times(time, line_numbers[has_time], path)

    def column(joint: str, quantity: str) -> np.ndarray:
        """The (T,) values in the rows that have a time, of which at least one must be known."""
        values = all_columns.get(ColumnKey(joint, quantity))
        if values is None or _is_empty(values[has_time]):
            raise UserError(f"{path} has no {quantity} for {joint}. Its columns must be {EXPECTED_COLUMNS}.")
        return values[has_time]

    def enabled_column(joint: str) -> np.ndarray:
        """The joint's own column, or else one for all joints. With neither, the torque was on throughout."""
        for name in (joint, UNNAMED):
            values = all_columns.get(ColumnKey(name, "enabled"))
            if values is not None and not _is_empty(values):
                return column(name, "enabled")
        return np.ones(len(time))

    position_quantity = "command" if to_play else "position"
    commands = [_hold_over_gaps(column(joint, "command")) for joint in joints]
    positions = [_interpolate_over_gaps(time, column(joint, position_quantity)) for joint in joints]
    enabled = [_hold_over_gaps(enabled_column(joint)) for joint in joints]
    return JointLog(
        name=path.stem,
        joints=joints,
        time=time - time[0],
        command=np.stack(commands, axis=1),
        position=np.stack(positions, axis=1),
        enabled=np.stack(enabled, axis=1) != 0,
    )


def read_joint_logs(source: Path, to_play: bool = False) -> list[JointLog]:
    """Reads one log, or all those in a folder, which must have the same joints."""
    require(source.exists(), f"{source} does not exist. Check the path.")
    paths = [source]
    if source.is_dir():
        paths = sorted(path for path in visible_entries(source) if path.suffix.lower() in _SUFFIXES)
    require(paths, f"{source} has no .csv file. Give a folder of joint logs, or one log.")
    logs = [read_joint_log(path, to_play) for path in paths]
    for path, log in zip(paths, logs, strict=True):
        require(log.joints == logs[0].joints, f"{path} has other joints than {paths[0]}. Identify them apart.")
    return logs


def _check_times(time: np.ndarray, line_numbers: np.ndarray, path: Path) -> None:
    require(len(time) >= _MIN_ROWS, f"{path} has {len(time)} rows. Record at least {_MIN_ROWS}.")
    intervals = np.diff(time)
    goes_back = intervals < 0
    if goes_back.any():
        line_number = line_numbers[goes_back.argmax() + 1]
        raise UserError(f"{path}: time goes back at line {line_number}. Give one recording a file.")
    median_interval = np.median(intervals)
    duration = time[-1] - time[0]
    require(
        0 < median_interval <= _MAX_INTERVAL and duration <= _MAX_DURATION,
        f"{path}: its rows are {median_interval:g} s apart, over {duration:g} s. If they are not seconds, give the "
        "unit, as in `time (ms)`. A log needs 4 rows a second or more, for at most an hour.",
    )


def _is_empty(values: np.ndarray) -> bool:
    return bool(np.isnan(values).all())


def _hold_over_gaps(values: np.ndarray) -> np.ndarray:
    """Replaces each NaN by the last known value before it, or at the start by the first known value."""
    known_rows = np.flatnonzero(~np.isnan(values))
    latest_known = np.searchsorted(known_rows, np.arange(len(values)), "right") - 1
    return values[known_rows[latest_known.clip(0)]]


def _interpolate_over_gaps(time: np.ndarray, values: np.ndarray) -> np.ndarray:
    is_known = ~np.isnan(values)
    return np.interp(time, time[is_known], values[is_known])


def write_joint_log(path: Path, joints: Sequence[str], time: np.ndarray, **quantities: np.ndarray) -> None:
    """Writes a whole log. `time` is (T,) seconds, and each quantity, such as `command`, is (T, J)."""
    rows = np.hstack([time[:, None], *quantities.values()])
    text = _format_header(joints, quantities) + "".join(_format_row(row) for row in rows)
    write_bytes(path, text.encode())


class JointLogWriter:
    """Writes a log row by row, so that a crash loses nothing."""

    def __init__(self, path: Path, joints: Sequence[str]) -> None:
        require(not path.exists(), f"{path} exists, and may be a recording. Log to another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("x", buffering=1, encoding="utf-8")
        self._file.write(_format_header(joints, ("command", "position")))
        self._start_time: float | None = None

    def add(self, time: float, command: np.ndarray, position: np.ndarray) -> None:
        """Writes (J,) commands and positions. `time` is in seconds on any clock, and is stored from the first row's."""
        if self._start_time is None:
            self._start_time = time
        self._file.write(_format_row([time - self._start_time, *command, *position]))

    def close(self) -> None:
        self._file.close()


def _format_header(joints: Sequence[str], quantities: Iterable[str]) -> str:
    titles = ["time"]
    for quantity in quantities:
        titles += [quantity if joint == UNNAMED else f"{joint}.{quantity}" for joint in joints]
    return ",".join(titles) + "\n"


def _format_row(values: Iterable[float]) -> str:
    return ",".join("" if np.isnan(value) else f"{value:.6f}" for value in values) + "\n"
