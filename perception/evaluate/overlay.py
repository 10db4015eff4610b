"""An estimate drawn on its frame."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.drawing import GREEN, MAGENTA, draw_axes, draw_caption, draw_pose
from perception.geometry.part import Part
from perception.runtime.locator import Estimate


def check_overlay_folder(overlays: Path | None, source: Path) -> None:
    """Overlays carry their images' names, so among the inputs they would replace them."""
    if overlays is not None:
        folder, inputs = overlays.resolve(), source.resolve()
        among = folder == inputs.parent if inputs.is_file() else folder.is_relative_to(inputs)
        require(not among, f"--overlay {overlays} is among the input images. Give another folder.")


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
