"""Parses a joint log's CSV text into columns of numbers, however a logger or a spreadsheet has written it."""

import csv
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import read_text

UNNAMED = "joint"
"""The name of the joint in a log whose columns name none."""

EXPECTED_COLUMNS = "time, command and position; or for an arm time, JOINT.command and JOINT.position"
"""Completes the sentence "Its columns must be ..." in messages."""

_COLUMN_TITLE = re.compile(
    r"""
    (?: (?P<joint> .+ ) [./_:\ ] )?
    (?P<quantity> time | command | position | enabled )
    (?: [\ _]* [(\[] (?P<bracketed> [^)\]]* ) [)\]]  # A unit, as in "time (ms)".
      | [\ _]+ (?P<suffix> \w+ )                     # A unit, as in "time_ms", or any other word.
    )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DELIMITERS = "\t;,"
_TIME_SCALES = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}  # To seconds.
_POSITION_SCALES = {  # To radians, or to metres for a sliding joint.
    "": 1,
    "rad": 1,
    "radians": 1,
    "m": 1,
    "mm": 1e-3,
    "deg": np.pi / 180,
    "degrees": np.pi / 180,
    "°": np.pi / 180,
}
_WORD_VALUES = {"": np.nan, "true": 1.0, "false": 0.0}
_MAX_RADIANS = 7.0  # A little over one revolution. A column without a unit that exceeds it is in other units.


class ColumnKey(NamedTuple):
    joint: str
    quantity: str
    """One of time, command, position and enabled."""


TIME = ColumnKey("", "time")


class LogColumns(NamedTuple):
    values: dict[ColumnKey, np.ndarray]
    """Each is (rows,) seconds, radians or metres, with NaN for an empty field."""
    line_numbers: np.ndarray
    """(rows,) where each row is in the file, from 1."""


class _Row(NamedTuple):
    line_number: int
    fields: list[str]


def read_columns(path: Path) -> LogColumns:
    """Reads the columns of a joint log whose titles name a known quantity, and ignores the others."""
    header, rows = _read_table(path)
    if rows and len(rows[-1].fields) < len(header):  # A recorder that was stopped leaves half a row.
        rows.pop()
    _check_row_lengths(header, rows, path)

    columns: dict[ColumnKey, np.ndarray] = {}
    for index, title in enumerate(header):
        match = _COLUMN_TITLE.fullmatch(title)
        if match is None:
            continue
        quantity = match["quantity"].lower()
        key = TIME if quantity == "time" else ColumnKey(match["joint"] or UNNAMED, quantity)
        scales = _TIME_SCALES if key == TIME else _POSITION_SCALES
        unit = (match["bracketed"] or match["suffix"] or "").strip().lower()
        if match["suffix"] and unit not in scales:  # It is another quantity, such as position_error.
            continue
        known_units = ", ".join(name for name in scales if name)
        require(unit in scales, f"{path}: {title} has an unknown unit. Use one of {known_units}.")
        require(key not in columns, f"{path} has two columns like {title}. Remove one.")

        values = np.array([_parse_number(row.fields[index], row.line_number, path) for row in rows]) * scales[unit]
        if key != TIME and not unit:
            require(
                not (np.abs(values) > _MAX_RADIANS).any(),
                f"{path}: {title} is too large for radians. Give its unit, as in `{title} (deg)`.",
            )
        columns[key] = values
    return LogColumns(columns, np.array([row.line_number for row in rows]))


def _read_table(path: Path) -> tuple[list[str], list[_Row]]:
    """Finds the header and its delimiter, and returns it with the rows below it. Any text above it is skipped."""
    lines = read_text(path).splitlines()
    for line_number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            fields = next(csv.reader([line.lstrip("# ")], delimiter=delimiter), [])
            titles = [field.strip() for field in fields]
            if _is_header(titles):
                return titles, _read_rows(lines[line_number:], delimiter, first_line_number=line_number + 1)
    raise UserError(f"{path} has no header row. Its columns must be {EXPECTED_COLUMNS}.")


def _is_header(titles: list[str]) -> bool:
    matches = [_COLUMN_TITLE.fullmatch(title) for title in titles]
    quantities = {match["quantity"].lower() for match in matches if match}
    return "time" in quantities and "command" in quantities


def _read_rows(lines: list[str], delimiter: str, first_line_number: int) -> list[_Row]:
    """Comments and empty rows are skipped."""
    rows = []
    for line_number, fields in enumerate(csv.reader(lines, delimiter=delimiter), first_line_number):
        if not _are_blank(fields) and not fields[0].startswith("#"):
            rows.append(_Row(line_number, fields))
    return rows


def _are_blank(fields: list[str]) -> bool:
    return not "".join(fields).strip()


def _check_row_lengths(header: list[str], rows: list[_Row], path: Path) -> None:
    """Spreadsheets add empty fields to the ends of lines, so those count neither in the header nor in a row."""
    last_titled_column = max(index for index, title in enumerate(header) if title)
    for line_number, fields in rows:
        is_too_short = len(fields) <= last_titled_column
        is_too_long = not _are_blank(fields[len(header) :])
        require(
            not is_too_short and not is_too_long,
            f"{path}: line {line_number} has {len(fields)} values under {len(header)} names. Fix or remove that line.",
        )


def _parse_number(field: str, line_number: int, path: Path) -> float:
    """Also takes a decimal comma, a typographic minus sign, true and false. An empty field is NaN."""
    text = field.strip().lower()
    if text in _WORD_VALUES:
        return _WORD_VALUES[text]
    with suppress(ValueError):
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if not math.isinf(value):
            return value
    raise UserError(f"{path}: line {line_number} has {field!r}, which is not a number. Fix or remove that line.")
