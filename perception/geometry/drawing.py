"""Labels and poses drawn on images, and contact sheets. Images are (H, W, 3) uint8 RGB."""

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


def draw_outline(image: np.ndarray, mask: np.ndarray, colour: Colour) -> None:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(image, contours, -1, colour, 1 + image.shape[1] // 1000)


def draw_axes(image: np.ndarray, part: Part, camera_from_part: np.ndarray, camera: Camera) -> None:
    """The mesh's x, y and z directions in red, green and blue, from the part's centre."""
    ends = transform(camera_from_part, part.centre + np.vstack([np.zeros(3), np.eye(3) * 0.3 * part.diameter]))
    origin, *tips = np.rint(camera.project(ends)).clip(-1e5, 1e5).astype(int).tolist()
    for tip, colour in zip(tips, [(255, 50, 50), (50, 230, 50), (70, 120, 255)], strict=True):
        cv2.line(image, origin, tip, colour, 1 + image.shape[1] // 500, cv2.LINE_AA)


def draw_pose(image: np.ndarray, part: Part, camera_from_part: np.ndarray, camera: Camera, colour: Colour) -> None:
    draw_outline(image, draw_depth(part, camera_from_part, camera) > 0, colour)


def draw_caption(image: np.ndarray, text: str) -> None:
    scale = max(0.4, image.shape[1] / 1300)
    (width, height), below = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    image[: height + below + 6, : width + 8] //= 3
    cv2.putText(image, text, (4, height + 3), cv2.FONT_HERSHEY_SIMPLEX, scale, WHITE, 1, cv2.LINE_AA)


def depth_picture(depth: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 grey of depth (H, W): bright is near, and black has no reading."""
    ends = np.quantile(depth[depth > 0], [0.01, 0.9]) if depth.any() else (0, 1)
    return cv2.cvtColor((np.interp(depth, ends, (255, 50)) * (depth > 0)).astype(np.uint8), cv2.COLOR_GRAY2RGB)


def contact_sheet(images: Sequence[np.ndarray], columns: int, width: int, height: int | None = None) -> np.ndarray:
    """A grid of cells, square unless `height` is given, with each image fitted into one."""
    height, gap = height or width, 2
    rows = -(-len(images) // columns)
    sheet = np.full((rows * (height + gap), columns * (width + gap), 3), 24, np.uint8)
    for index, image in enumerate(images):
        factor = min(width / image.shape[1], height / image.shape[0])
        size = max(1, int(image.shape[1] * factor)), max(1, int(image.shape[0] * factor))
        top, left = index // columns * (height + gap), index % columns * (width + gap)
        method = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
        sheet[top : top + size[1], left : left + size[0]] = cv2.resize(image, size, interpolation=method)
    return sheet
