"""Draws estimates of poses and keypoints on their images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.drawing import GREEN, MAGENTA, WHITE, Colour, draw_axes, draw_caption, draw_outline, draw_pose
from perception.geometry.part import Part
from perception.runtime.pose.estimate import UNCLAIMED, Estimate
from perception.runtime.visuomotor import MIN_PRESENCE

_HUE_STEP = 0.382  # The golden angle, in turns, which keeps any number of consecutive hues apart.
_MASK_OPACITY = 0.25
_KEYPOINT_COLOURS: tuple[Colour, ...] = (GREEN, (70, 200, 255), (255, 200, 40), MAGENTA)
_BLACK: Colour = (0, 0, 0)
_MIN_KEYPOINT_PICTURE_WIDTH = 480  # Pixels. A smaller image is enlarged, so that the legend can be read.


def check_overlay_folder(overlays: Path | None, source: Path) -> None:
    """Refuses an output folder among the input images. Overlays take their images' names, and would replace them."""
    if overlays is None:
        return
    folder = overlays.resolve()
    inputs = source.resolve()
    is_among_inputs = (folder == inputs.parent) if inputs.is_file() else folder.is_relative_to(inputs)
    require(not is_among_inputs, f"{overlays} is among the input images. Give another folder.")


def picture_name(image_name: str, suffix: str) -> str:
    """A name with another suffix keeps it too, so that a.png and a.jpg do not share one output."""
    return image_name.removesuffix(suffix) + suffix


def overlay(
    rgb: np.ndarray, camera: Camera, part: Part, estimate: Estimate | None, truths: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """A copy of `rgb` with the estimate outlined in green, and each true `camera_from_part` (4, 4) in magenta."""
    image = rgb.copy()
    for camera_from_part in truths:
        draw_pose(image, part, camera_from_part, camera, MAGENTA)
    if estimate is None:
        draw_caption(image, "not found")
    else:
        draw_pose(image, part, estimate.camera_from_part, camera, GREEN)
        draw_axes(image, part, estimate.camera_from_part, camera)
        draw_caption(image, f"confidence {estimate.confidence:.2f}")
    return image


def overlay_all(
    rgb: np.ndarray, camera: Camera, parts: Sequence[Part], estimates: Sequence[Estimate], instances: np.ndarray
) -> np.ndarray:
    """A copy of `rgb` with each estimate's mask and its pose's outline in a colour of its own, and its axes.

    `instances` (H, W) is the estimates' `instance_map`. Foreground that belongs to no estimate is outlined in white.
    """
    image = rgb.copy()
    draw_outline(image, instances == UNCLAIMED, WHITE)
    parts_by_id = {part.object_id: part for part in parts}
    for number, estimate in enumerate(estimates, 1):
        mask = instances == number
        hue = number * _HUE_STEP % 1
        colour = np.array(colorsys.hsv_to_rgb(hue, 0.9, 255))
        image[mask] = (1 - _MASK_OPACITY) * image[mask] + _MASK_OPACITY * colour
        part = parts_by_id[estimate.object_id]
        draw_pose(image, part, estimate.camera_from_part, camera, tuple(colour.astype(int).tolist()))

    for estimate in estimates:
        draw_axes(image, parts_by_id[estimate.object_id], estimate.camera_from_part, camera)
    draw_caption(image, f"{len(estimates)} found")
    return image


def overlay_keypoints(
    rgb: np.ndarray,
    keypoints: np.ndarray,
    presence: np.ndarray,
    names: Sequence[str],
    caption_lines: Sequence[str] = (),
    learned_keypoints: np.ndarray | None = None,
) -> np.ndarray:
    """A copy of `rgb` with a ring on each keypoint that is seen, and a legend in a strip below it.

    Args:
        rgb: (H, W, 3) uint8.
        keypoints: (K, 2) its pixels.
        presence: (K,) from 0 to 1.
        names: Of the keypoints.
        caption_lines: More text for the strip, beside the legend.
        learned_keypoints: (A, 2) pixels of keypoints without labels, which are drawn as white dots.
    """
    zoom = max(1.0, _MIN_KEYPOINT_PICTURE_WIDTH / rgb.shape[1])
    image = cv2.resize(rgb, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_LINEAR)
    radius = image.shape[1] // 70

    def draw_marker(pixel: np.ndarray, marker_radius: int, colour: Colour) -> None:
        centre = np.rint((pixel + 0.5) * zoom - 0.5).astype(int).tolist()
        cv2.circle(image, centre, marker_radius, _BLACK, radius // 3 + 2, cv2.LINE_AA)
        cv2.circle(image, centre, marker_radius, colour, radius // 3, cv2.LINE_AA)

    legend = []
    for index, (name, pixel, probability) in enumerate(zip(names, keypoints, presence, strict=True)):
        colour = _KEYPOINT_COLOURS[index % len(_KEYPOINT_COLOURS)]
        if probability >= MIN_PRESENCE:
            draw_marker(pixel, radius, colour)
        status = "presence" if probability >= MIN_PRESENCE else "not seen, presence"
        legend.append((f"o {name}: {status} {probability:.2f}", colour))
    if learned_keypoints is not None and len(learned_keypoints):
        for pixel in learned_keypoints:
            draw_marker(pixel, radius // 4, WHITE)
        legend.append(("dots: learned keypoints", WHITE))
    captions = [(line, WHITE) for line in caption_lines]
    return np.vstack([image, _text_strip(image.shape[1], [legend, captions])])


def _text_strip(width: int, columns: Sequence[Sequence[tuple[str, Colour]]]) -> np.ndarray:
    """A black image of that width, with columns of coloured lines of text."""
    scale = width / 1300
    line_height = round(40 * scale)
    rows = max(len(column) for column in columns)
    strip = np.zeros((rows * line_height + line_height // 2, width, 3), np.uint8)
    for column_index, column in enumerate(columns):
        left = column_index * width // len(columns) + line_height // 2
        for row, (text, colour) in enumerate(column, 1):
            origin = (left, row * line_height)
            cv2.putText(strip, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, colour, 1 + width // 1500, cv2.LINE_AA)
    return strip
