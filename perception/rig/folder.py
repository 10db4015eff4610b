"""The folder in which the steps of `sim2real rig` leave their results for each other, and for `deploy`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perception.errors import UserError, require
from perception.formats.cameras import read_camera
from perception.formats.files import check_version, expecting, numbers, read_json, write_json
from perception.geometry.camera import Camera
from perception.rig.board import Boards
from perception.rig.board_description import board_from_values

_FORMAT_VERSION = 1
_MIN_SQUARE_MM = 5
_MAX_SQUARE_MM = 200


@dataclass(frozen=True)
class Rig:
    """The calibration files of one camera and one arm."""

    folder: Path

    @property
    def printout_file(self) -> Path:
        return self.folder / "boards.pdf"

    @property
    def camera_file(self) -> Path:
        """The intrinsics."""
        return self.folder / "camera.json"

    @property
    def camera_views_folder(self) -> Path:
        """The views that a live calibration of the intrinsics took."""
        return self.folder / "camera"

    @property
    def calibration_file(self) -> Path:
        """The hand-eye calibration."""
        return self.folder / "calibration.json"

    @property
    def hand_eye_views_folder(self) -> Path:
        return self.folder / "handeye"

    def read_camera(self, override: Path | None = None) -> Camera:
        """Reads the intrinsics from `override` if it is given, and otherwise the rig's own."""
        require(
            override or self.camera_file.is_file(),
            f"{self.camera_file} does not exist. Make it with `sim2real rig camera`, or give --camera.",
        )
        return read_camera(override or self.camera_file)

    @staticmethod
    def _described_board(path: Path) -> dict[str, Any]:
        """Empty for our own boards, and for a damaged file, which --square-mm replaces."""
        with suppress(UserError):
            stored = read_json(path)
            if isinstance(stored, dict) and "columns" in stored:
                return stored
        return {}

    def boards(self, square_mm: float | None = None, description: Path | None = None) -> Boards:
        """Returns the boards at their printed size, or the user's own. What is given is stored for later steps."""
        path = self.folder / "board.json"
        if description:
            from perception.formats.configs import read_yaml  # The robot's computer may have no YAML parser.

            given = read_yaml(description)
        else:
            given = self._described_board(path)
        if description or given:
            if square_mm is not None:
                given["square_mm"] = square_mm
            check_version(description or path, given.get("format_version", _FORMAT_VERSION), _FORMAT_VERSION)
            board = board_from_values(given, description or path)
            if description or square_mm is not None:
                write_json(path, {"format_version": _FORMAT_VERSION, **given})
            return Boards(board, board)

        if square_mm is not None:
            require(
                _MIN_SQUARE_MM <= square_mm <= _MAX_SQUARE_MM,
                f"--square-mm is {square_mm:g}. Give millimetres, between {_MIN_SQUARE_MM} and {_MAX_SQUARE_MM}.",
            )
            write_json(path, {"format_version": _FORMAT_VERSION, "square_mm": square_mm})
        if not path.is_file():
            return Boards.with_square()

        with expecting(path, "the boards' square_mm"):
            stored = read_json(path)
            check_version(path, stored["format_version"], _FORMAT_VERSION)
            stored_mm = float(numbers(stored["square_mm"]))
        require(
            _MIN_SQUARE_MM <= stored_mm <= _MAX_SQUARE_MM,
            f"{path}: square_mm is {stored_mm:g}. Give the printed size again with --square-mm.",
        )
        return Boards.with_square(stored_mm / 1000)
