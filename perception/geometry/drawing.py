"""Overlays of labels and poses, and contact sheets. Images are (H, W, 3) uint8 RGB, and `draw_*` works in place."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth

Colour = tuple[int, int, int]
GREEN: Colour = (60, 255, 90)
MAGENTA: Colour = (255, 70, 220)
WHITE: Colour = (255, 255, 255)

_AXIS_COLOURS: tuple[Colour, ...] = ((255, 50, 50), (50, 230, 50), (70, 120, 255))  # Of x, y and z.
_AXIS_LENGTH = 0.3  # Diameters.
_MAX_COORDINATE = 1e5  # Pixels. A point near the camera's plane would overflow OpenCV's integers.
_SHEET_GAP = 2  # Pixels between tiles.
_SHEET_BACKGROUND = 24  # A grey level.


def draw_outline(image: np.ndarray, mask: np.ndarray, colour: Colour) -> None:
    """Draws the boundary of a boolean mask (H, W)."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    thickness = 1 + image.shape[1] // 1000
    cv2.drawContours(image, contours, -1, colour, thickness)


def draw_axes(image: np.ndarray, part: Part, camera_from_part: np.ndarray, camera: Camera) -> None:
    """Draws the mesh's x, y and z directions in red, green and blue, from the part's centre."""
    offsets = np.vstack([np.zeros(3), np.eye(3) * _AXIS_LENGTH * part.diameter])
    pixels = camera.project(transform(camera_from_part, part.centre + offsets))
    origin, *tips = np.rint(pixels).clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(int).tolist()
    thickness = 1 + image.shape[1] // 500
    for tip, colour in zip(tips, _AXIS_COLOURS, strict=True):
        cv2.line(image, origin, tip, colour, thickness, cv2.LINE_AA)


def draw_point(image: np.ndarray, point: np.ndarray, camera: Camera, colour: Colour) -> None:
    """Draws a ring around a point (3,) in the camera's frame, unless it is behind the camera."""
    if point[2] > 0:
        centre = np.rint(camera.project(point)).clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(int).tolist()
        cv2.circle(image, centre, 4 + image.shape[1] // 150, colour, 1 + image.shape[1] // 500, cv2.LINE_AA)


def draw_pose(image: np.ndarray, part: Part, camera_from_part: np.ndarray, camera: Camera, colour: Colour) -> None:
    """Draws the outline of the part's silhouette at a pose."""
    draw_outline(image, draw_depth(part, camera_from_part, camera) > 0, colour)


def draw_caption(image: np.ndarray, text: str) -> None:
    """Writes one line of text on a darkened box in the top left corner."""
    scale = max(0.4, image.shape[1] / 1300)
    (width, height), baseline = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    image[: height + baseline + 6, : width + 8] //= 3
    cv2.putText(image, text, (4, height + 3), cv2.FONT_HERSHEY_SIMPLEX, scale, WHITE, 1, cv2.LINE_AA)


def depth_picture(depth: np.ndarray) -> np.ndarray:
    """Turns a depth map (H, W) into a grey image, in which bright is near and black has no reading."""
    valid = depth > 0
    depth_range = np.quantile(depth[valid], [0.01, 0.9]) if depth.any() else (0, 1)
    grey = np.interp(depth, depth_range, (255, 50)) * valid
    return cv2.cvtColor(grey.astype(np.uint8), cv2.COLOR_GRAY2RGB)


def contact_sheet(images: Sequence[np.ndarray], columns: int, width: int, height: int | None = None) -> np.ndarray:
    """Lays images out in a grid. Each is scaled to fit a tile of `width` x `height` pixels, by default a square."""
    height = height or width
    row_pitch = height + _SHEET_GAP
    column_pitch = width + _SHEET_GAP
    rows = math.ceil(len(images) / columns)
    sheet = np.full((rows * row_pitch, columns * column_pitch, 3), _SHEET_BACKGROUND, np.uint8)
    for index, image in enumerate(images):
        tile = _resize_to_fit(image, width, height)
        row, column = divmod(index, columns)
        top = row * row_pitch
        left = column * column_pitch
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet


def _resize_to_fit(image: np.ndarray, width: int, height: int) -> np.ndarray:
    factor = min(width / image.shape[1], height / image.shape[0])
    new_width = max(1, int(image.shape[1] * factor))
    new_height = max(1, int(image.shape[0] * factor))
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, (new_width, new_height), interpolation=interpolation)
