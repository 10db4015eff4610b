"""An estimate drawn on its frame."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.drawing import GREEN, MAGENTA, WHITE, draw_axes, draw_caption, draw_outline, draw_pose
from perception.geometry.part import Part
from perception.runtime.pose.estimate import UNCLAIMED, Estimate


def check_overlay_folder(overlays: Path | None, source: Path) -> None:
    """Overlays carry their images' names, so among the inputs they would replace them."""
    if overlays is not None:
        folder, inputs = overlays.resolve(), source.resolve()
        among = folder == inputs.parent if inputs.is_file() else folder.is_relative_to(inputs)
        require(not among, f"{overlays} is among the input images. Give another folder.")


def overlay(
    rgb: np.ndarray, camera: Camera, part: Part, estimate: Estimate | None, truths: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """The estimate is green, and labelled poses are magenta."""
    image = rgb.copy()
    for truth in truths:
        draw_pose(image, part, truth, camera, MAGENTA)
    if estimate is not None:
        draw_pose(image, part, estimate.camera_from_part, camera, GREEN)
        draw_axes(image, part, estimate.camera_from_part, camera)
    draw_caption(image, "not found" if estimate is None else f"confidence {estimate.confidence:.2f}")
    return image


def overlay_all(
    rgb: np.ndarray, camera: Camera, parts: Sequence[Part], estimates: Sequence[Estimate], segments: np.ndarray
) -> np.ndarray:
    """Each instance of `instance_map`'s `segments` in a colour of its own, with its axes; the unclaimed in white."""
    image, by_id = rgb.copy(), {part.object_id: part for part in parts}
    draw_outline(image, segments == UNCLAIMED, WHITE)
    for number in range(1, len(estimates) + 1):
        colour = np.array(colorsys.hsv_to_rgb(number * 0.382 % 1, 0.9, 255))
        image[segments == number] = 0.6 * image[segments == number] + 0.4 * colour
        draw_outline(image, segments == number, tuple(colour.astype(int).tolist()))
    for estimate in estimates:
        draw_axes(image, by_id[estimate.object_id], estimate.camera_from_part, camera)
    draw_caption(image, f"{len(estimates)} found")
    return image
