"""Draws pose estimates on their images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.drawing import GREEN, MAGENTA, WHITE, draw_axes, draw_caption, draw_outline, draw_pose
from perception.geometry.part import Part
from perception.runtime.pose.estimate import UNCLAIMED, Estimate

_HUE_STEP = 0.382  # The golden angle, in turns, which keeps any number of consecutive hues apart.
_MASK_OPACITY = 0.4


def check_overlay_folder(overlays: Path | None, source: Path) -> None:
    """Refuses an output folder among the input images. Overlays take their images' names, and would replace them."""
    if overlays is None:
        return
    folder = overlays.resolve()
    inputs = source.resolve()
    is_among_inputs = (folder == inputs.parent) if inputs.is_file() else folder.is_relative_to(inputs)
    require(not is_among_inputs, f"{overlays} is among the input images. Give another folder.")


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
    """A copy of `rgb` with each estimate's mask in a colour of its own, and its axes.

    `instances` (H, W) is the estimates' `instance_map`. Foreground that belongs to no estimate is outlined in white.
    """
    image = rgb.copy()
    draw_outline(image, instances == UNCLAIMED, WHITE)
    for number in range(1, len(estimates) + 1):
        mask = instances == number
        hue = number * _HUE_STEP % 1
        colour = np.array(colorsys.hsv_to_rgb(hue, 0.9, 255))
        image[mask] = (1 - _MASK_OPACITY) * image[mask] + _MASK_OPACITY * colour
        draw_outline(image, mask, tuple(colour.astype(int).tolist()))

    parts_by_id = {part.object_id: part for part in parts}
    for estimate in estimates:
        draw_axes(image, parts_by_id[estimate.object_id], estimate.camera_from_part, camera)
    draw_caption(image, f"{len(estimates)} found")
    return image
