"""boards.pdf, from which the calibration boards are printed."""

import io
from pathlib import Path

import cv2
import numpy as np

from perception.formats.files import write_bytes
from perception.rig.board import AnyBoard, Boards

_SQUARE_PIXELS = 420  # Each bit of a marker is then a whole number of pixels.
_PAGE_SIZE = np.array([0.279, 0.210])  # Metres. This fits on both A4 and US Letter.
_MARGIN = 0.012  # Metres.
_METRES_PER_INCH = 0.0254
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def write_printout(path: Path, boards: Boards) -> None:
    """Writes a PDF with each board at its true size on a page of its own. Large boards get larger pages."""
    from PIL import Image

    page_size = np.maximum(_PAGE_SIZE, boards.table.size + 2 * _MARGIN)
    table_page = Image.fromarray(_draw_page(boards.table, "table", page_size))
    hand_page = Image.fromarray(_draw_page(boards.hand, "hand", page_size))
    dots_per_inch = _SQUARE_PIXELS / boards.table.square * _METRES_PER_INCH
    content = io.BytesIO()
    table_page.save(content, "PDF", save_all=True, append_images=[hand_page], resolution=dots_per_inch)
    write_bytes(path, content.getvalue())


def _draw_page(board: AnyBoard, name: str, page_size: np.ndarray) -> np.ndarray:
    """Returns a (H, W) bool image, true where white, of a board and its caption. `page_size` is (2,) metres."""
    pixels_per_metre = _SQUARE_PIXELS / board.square
    page = np.full(np.rint(page_size[::-1] * pixels_per_metre).astype(int), 255, np.uint8)
    picture = board.picture(_SQUARE_PIXELS)
    top, left = (np.array(page.shape) - picture.shape) // 2
    bottom = top + picture.shape[0]
    right = left + picture.shape[1]
    page[top:bottom, left:right] = picture

    caption = (
        f"The {name} board. Print at 100%, and glue it to something flat. Its {board.columns} squares span "
        f"{board.size[0] * 1000:.1f} mm. If yours do not, give a square's size with --square-mm."
    )
    margin = round(_MARGIN * pixels_per_metre)
    baseline = bottom + round(pixels_per_metre / 100)  # A centimetre below the board.
    (unscaled_width, _), _ = cv2.getTextSize(caption, _FONT, 1, 1)
    scale_to_fit = (page.shape[1] - 2 * margin) / unscaled_width
    font_scale = min(scale_to_fit, pixels_per_metre / 10_000) * 0.95
    cv2.putText(page, caption, (margin, baseline), _FONT, font_scale, 0, 1)
    return page > 127
