"""The folder in which the steps of `rig` leave their results for each other."""

import io
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.files import check_version, expecting, numbers, read_json, write_bytes, write_json
from perception.geometry.camera import Camera
from perception.rig.board import SQUARE, Board, Boards

_FORMAT_VERSION = 1
_SQUARE_PIXELS = 420  # A marker's cells are then whole pixels.
_PAGE, _MARGIN = np.array([0.279, 0.210]), 0.012  # Metres that A4 and US Letter share.


@dataclass(frozen=True)
class Rig:
    folder: Path

    @property
    def camera_file(self) -> Path:
        return self.folder / "camera.json"

    @property
    def calibration_file(self) -> Path:
        return self.folder / "calibration.json"

    @property
    def board_views(self) -> Path:
        return self.folder / "handeye"

    def camera(self, given: Path | None) -> Camera:
        require(
            given or self.camera_file.is_file(),
            f"{self.camera_file} does not exist. Make it with `sim2real rig camera`, or give --camera.",
        )
        return read_camera(given or self.camera_file)

    def boards(self, square_mm: float | None = None) -> Boards:
        """A size that is given is remembered."""
        path = self.folder / "board.json"
        if square_mm is not None:
            require(5 <= square_mm <= 200, f"--square-mm is {square_mm:g}. Give millimetres, between 5 and 200.")
            write_json(path, {"format_version": _FORMAT_VERSION, "square_mm": square_mm})
        if not path.is_file():
            return Boards.of(SQUARE)
        with expecting(path, "the boards' square_mm"):
            stored = read_json(path)
            check_version(path, stored["format_version"], _FORMAT_VERSION)
            size = float(numbers(stored["square_mm"]))
        require(5 <= size <= 200, f"{path}: square_mm is {size:g}. Give the printed size again with --square-mm.")
        return Boards.of(size / 1000)

    def write_printout(self, boards: Boards) -> Path:
        from PIL import Image

        path, content = self.folder / "boards.pdf", io.BytesIO()
        paper = np.maximum(_PAGE, boards.table.size + 2 * _MARGIN)
        first, second = (Image.fromarray(_page(it, name, paper) > 127) for name, it in boards._asdict().items())
        dots_per_inch = _SQUARE_PIXELS / boards.table.square * 0.0254
        first.save(content, "PDF", save_all=True, append_images=[second], resolution=dots_per_inch)
        write_bytes(path, content.getvalue())
        return path


def _page(board: Board, name: str, paper: np.ndarray) -> np.ndarray:
    """(H, W) uint8, for paper of (2,) metres."""
    per_metre, picture = _SQUARE_PIXELS / board.square, board.picture(_SQUARE_PIXELS)
    page = np.full(np.rint(paper[::-1] * per_metre).astype(int), 255, np.uint8)
    top, left = (np.array(page.shape) - picture.shape) // 2
    page[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    words = (
        f"The {name} board. Print at 100%, and glue it to something flat. Its {board.columns} squares span "
        f"{board.size[0] * 1000:.1f} mm. If yours do not, give a square's size with --square-mm."
    )
    font, place = (
        cv2.FONT_HERSHEY_SIMPLEX,
        (round(_MARGIN * per_metre), top + picture.shape[0] + round(per_metre / 100)),
    )
    scale = (page.shape[1] - 2 * place[0]) / cv2.getTextSize(words, font, 1, 1)[0][0]
    cv2.putText(page, words, place, font, min(scale, per_metre / 10_000) * 0.95, 0, 1)
    return page
