"""Reads the description of somebody else's board, and says why a board was not found in an image."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import require
from perception.formats.files import expecting, numbers
from perception.rig.board import AnyBoard, Board, Boards, Chessboard

DIAGNOSED_IMAGES = 5
"""How many to give `why_not_found`."""
_SQUARE_MM = (2, 500)
_CONTENT = "columns and rows of squares, and square_mm. A ChArUco board also has a dictionary and a marker_mm"
_KEYS = ("format_version", "columns", "rows", "square_mm", "dictionary", "marker_mm", "first_marker", "legacy")
_MAX_SQUARES = 50
_DICTIONARIES = {name.upper(): name for name in dir(cv2.aruco) if name.startswith("DICT_")}
_SEARCHED_DICTIONARIES = ("DICT_4X4_1000", "DICT_5X5_1000", "DICT_6X6_1000", "DICT_7X7_1000", "DICT_ARUCO_ORIGINAL")
_MIN_MARKERS = 6


def board_from_values(values: Mapping[str, Any], path: Path) -> AnyBoard:
    with expecting(path, _CONTENT):
        for key in values:
            require(key in _KEYS, f"{path} has the unknown key {key}. It must hold {_CONTENT}.")
        columns, rows, square_mm = numbers([values["columns"], values["rows"], values["square_mm"]], 3).tolist()
        require(
            all(count.is_integer() and 3 <= count <= _MAX_SQUARES for count in (columns, rows)),
            f"{path}: columns and rows count whole squares, from 3 to {_MAX_SQUARES}.",
        )
        require(
            _SQUARE_MM[0] <= square_mm <= _SQUARE_MM[1],
            f"{path}: square_mm is {square_mm:g}. Give millimetres, from {_SQUARE_MM[0]} to {_SQUARE_MM[1]}.",
        )
        if "dictionary" not in values and "marker_mm" not in values:
            require(min(columns, rows) >= 4, f"{path}: a chessboard needs at least 4 squares each way.")
            return Chessboard(int(columns), int(rows), square_mm / 1000)

        name = "DICT_" + re.sub(r"^(.*\.)?DICT_", "", str(values["dictionary"]).strip().upper())
        require(name in _DICTIONARIES, f"{path}: {values['dictionary']} is none of OpenCV's, such as DICT_5X5_100.")
        marker_fraction = float(numbers(values["marker_mm"])) / square_mm
        require(0.2 < marker_fraction < 1, f"{path}: marker_mm must be less than square_mm, and in millimetres too.")
        require(values.get("legacy") in (None, True, False), f"{path}: legacy must be true or false.")
        first_marker = int(values.get("first_marker", 0))
    dictionary = getattr(cv2.aruco, _DICTIONARIES[name])
    require(
        0 <= first_marker <= len(cv2.aruco.getPredefinedDictionary(dictionary).bytesList) - columns * rows // 2,
        f"{path}: {name} has too few markers for that board. Check the dictionary.",
    )
    return Board(
        int(columns), int(rows), square_mm / 1000, first_marker, dictionary, marker_fraction, values.get("legacy")
    )


def why_not_found(board: AnyBoard, images: Sequence[np.ndarray]) -> str | None:
    """A reason that holds for most of some images (H, W, 3) in which the board was not detected, or None."""
    reasons = [_reason(board, rgb) for rgb in images]
    commonest = max(reasons, key=reasons.count, default=None)
    return commonest if 2 * reasons.count(commonest) > len(reasons) else None


def _reason(board: AnyBoard, rgb: np.ndarray) -> str | None:
    if isinstance(board, Chessboard):
        if Chessboard(board.columns + 1, board.rows + 1, board.square).detect(rgb):
            return "The chessboard has one more square each way. Count its squares, and not its inner corners."
        return None
    if board.detect(np.ascontiguousarray(rgb[:, ::-1])):
        return "The images are mirrored. Turn that off in the camera or its program, and take them again."
    counts = {}
    for name in _SEARCHED_DICTIONARIES:
        detector = cv2.aruco.ArucoDetector(cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, name)))
        counts[name] = len(detector.detectMarkers(rgb)[0])
    name = max(counts, key=counts.__getitem__)
    if counts[name] < _MIN_MARKERS:
        return None
    expected = "not our board" if board in Boards.with_square(board.square) else "not the board that is described"
    return f"They show markers of {name} or a smaller dictionary, but that is {expected}. Describe it with --board."
