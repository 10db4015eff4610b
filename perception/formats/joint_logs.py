"""Joint logs: CSV files of what servos were told, and what they did."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import read_text, visible_entries, write_bytes

UNNAMED = "joint"
"""The joint of a log whose columns name none."""
_COLUMN = re.compile(r"(?:(.+)[./_: ])?(time|command|position|enabled)(?:[ _]*[(\[]([^)\]]*)[)\]]|[ _]+(\w+))?", re.I)
_SECONDS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_RADIANS = {"": 1, "rad": 1, "radians": 1, "m": 1, "mm": 1e-3} | dict.fromkeys(("deg", "degrees", "°"), np.pi / 180)
_WORDS = {"": "nan", "true": "1", "false": "0"}
_MIN_ROWS, _LONGEST_INTERVAL, _LONGEST_LOG, _MAX_RADIANS = 20, 0.25, 3600, 7.0
_LAYOUT = "time, command and position; or for an arm time, JOINT.command and JOINT.position"


@dataclass(frozen=True)
class JointLog:
    name: str
    joints: list[str]
    time: np.ndarray
    """(T,) seconds from the first row, rising."""
    command: np.ndarray
    """(T, J) radians, or metres for a slide. Each holds until the next."""
    position: np.ndarray
    enabled: np.ndarray
    """(T, J) bool: whether the torque was on."""


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, and the numbered rows below it. A title above it, comments and empty rows are passed over."""
    lines = read_text(path).splitlines()
    for number, line in enumerate(lines):
        for delimiter in "\t;,":
            header = [cell.strip() for cell in next(csv.reader([line.lstrip("# ")], delimiter=delimiter), [])]
            if {"time", "command"} <= {match[2].lower() for cell in header if (match := _COLUMN.fullmatch(cell))}:
                rows = enumerate(csv.reader(lines[number + 1 :], delimiter=delimiter), number + 2)
                return header, [(at, row) for at, row in rows if "".join(row).strip() and row[0][:1] != "#"]
    raise UserError(f"{path} has no header row. Its columns must be {_LAYOUT}.")


def _number(cell: str, path: Path, line: int) -> float:
    text = cell.strip().lower()
    try:
        value = float(_WORDS.get(text, text).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = np.inf
    require(not np.isinf(value), f"{path}: line {line} has {cell!r}, which is not a number. Fix or remove that line.")
    return value


def _columns(path: Path) -> tuple[dict[tuple[str, str], np.ndarray], np.ndarray]:
    """By joint and quantity, in seconds and radians, with NaN for empty cells; and each row's line."""
    (header, rows), columns = _table(path), {}
    if rows and len(rows[-1][1]) < len(header):  # A recorder that was stopped leaves half a row.
        rows.pop()
    for line, row in rows:
        require(
            not "".join(row[len(header) :]).strip() and len(row) >= len("\0".join(header).rstrip("\0").split("\0")),
            f"{path}: line {line} has {len(row)} values under {len(header)} names. Fix or remove that line.",
        )
    for at, title in enumerate(header):
        if match := _COLUMN.fullmatch(title):
            quantity, unit = match[2].lower(), (match[3] or match[4] or "").strip().lower()
            scales = _SECONDS if quantity == "time" else _RADIANS
            if match[4] and unit not in scales:  # Such as position_error.
                continue
            key = ("" if quantity == "time" else match[1] or UNNAMED, quantity)
            require(
                unit in scales, f"{path}: {title} has an unknown unit. Use one of {', '.join(filter(None, scales))}."
            )
            require(key not in columns, f"{path} has two columns like {title}. Remove one.")
            columns[key] = np.array([_number(row[at], path, line) for line, row in rows]) * scales[unit]
            require(
                unit or quantity == "time" or not (np.abs(columns[key]) > _MAX_RADIANS).any(),
                f"{path}: {title} is too large for radians. Give its unit, as in `{title} (deg)`.",
            )
    return columns, np.array([line for line, _ in rows])


def _filled(time: np.ndarray, values: np.ndarray, held: bool) -> np.ndarray:
    known = np.flatnonzero(~np.isnan(values))
    if held:
        return values[known[(np.searchsorted(known, np.arange(len(time)), "right") - 1).clip(0)]]
    return np.interp(time, time[known], values[known])


def read_joint_log(path: Path, to_play: bool = False) -> JointLog:
    """One that is `to_play` needs no positions."""
    columns, lines = _columns(path)
    columns = {key: it for key, it in columns.items() if key[1] != "enabled" or not np.isnan(it).all()}
    if to_play:
        columns |= {(joint, "position"): it for (joint, quantity), it in columns.items() if quantity == "command"}
    require(("", "time") in columns, f"{path} has no time in seconds. Its columns must be {_LAYOUT}.")
    timed = ~np.isnan(columns["", "time"])
    time, joints = columns["", "time"][timed], sorted({joint for joint, quantity in columns if quantity == "command"})
    require(joints, f"{path} has no command. Its columns must be {_LAYOUT}.")
    require(len(time) >= _MIN_ROWS, f"{path} has {len(time)} rows. Record at least {_MIN_ROWS}.")
    back = np.diff(time) < 0
    require(
        not back.any(), f"{path}: time goes back at line {lines[timed][back.argmax() + 1]}. Give one recording a file."
    )
    require(
        0 < np.median(np.diff(time)) <= _LONGEST_INTERVAL and time[-1] - time[0] <= _LONGEST_LOG,
        f"{path}: its rows are {np.median(np.diff(time)):g} s apart, over {time[-1] - time[0]:g} s. If they are not "
        "seconds, give the unit, as in `time (ms)`. A log needs 4 rows a second or more, for at most an hour.",
    )
    arrays = []
    for quantity in ("command", "position", "enabled"):
        each = []
        for joint in joints:
            switch = (
                columns.get((UNNAMED, quantity), np.ones(len(lines)))
                if quantity == "enabled"
                else np.full(len(lines), np.nan)
            )
            values = columns.get((joint, quantity), switch)[timed]
            require(not np.isnan(values).all(), f"{path} has no {quantity} for {joint}. Its columns must be {_LAYOUT}.")
            each.append(_filled(time, values, held=quantity != "position"))
        arrays.append(np.stack(each, axis=1))
    return JointLog(path.stem, joints, time - time[0], arrays[0], arrays[1], arrays[2] != 0)


def read_joint_logs(source: Path, to_play: bool = False) -> list[JointLog]:
    """A file, or those in a folder. They must have the same joints."""
    require(source.exists(), f"{source} does not exist. Check the path.")
    entries = sorted(visible_entries(source)) if source.is_dir() else []
    paths = [it for it in entries if it.suffix.lower() in (".csv", ".tsv")] if source.is_dir() else [source]
    require(paths, f"{source} has no .csv file. Give a folder of joint logs, or one log.")
    logs = [read_joint_log(path, to_play) for path in paths]
    for path, log in zip(paths, logs, strict=True):
        require(log.joints == logs[0].joints, f"{path} has other joints than {paths[0]}. Identify them apart.")
    return logs


def _header(joints: Sequence[str], quantities: Iterable[str]) -> str:
    names = [name if joint == UNNAMED else f"{joint}.{name}" for name in quantities for joint in joints]
    return ",".join(["time", *names]) + "\n"


def _line(values: Iterable[float]) -> str:
    return ",".join("" if np.isnan(value) else f"{value:.6f}" for value in values) + "\n"


def write_joint_log(path: Path, joints: Sequence[str], time: np.ndarray, **quantities: np.ndarray) -> None:
    """Each quantity is (T, J)."""
    rows = np.hstack([time[:, None], *quantities.values()])
    write_bytes(path, "".join([_header(joints, quantities), *map(_line, rows)]).encode())


class JointLogWriter:
    """Row by row, so that a crash loses nothing."""

    def __init__(self, path: Path, joints: Sequence[str]) -> None:
        require(not path.exists(), f"{path} exists, and may be a recording. Log to another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("x", buffering=1, encoding="utf-8")
        self._file.write(_header(joints, ("command", "position")))
        self._start: float | None = None

    def add(self, time: float, command: np.ndarray, position: np.ndarray) -> None:
        self._start = time if self._start is None else self._start
        self._file.write(_line([time - self._start, *command, *position]))

    def close(self) -> None:
        self._file.close()
