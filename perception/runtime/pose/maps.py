"""What the network takes and gives, whether it runs in onnxruntime or in torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.views import View, source_pixels

STRIDE = 4
"""Pixels along the side of one cell of the maps."""


@dataclass(frozen=True)
class InputSpec:
    """The views that an encoder was trained on."""

    size: int
    """Side of a close view, pixels."""
    span: float
    """The part's diameter over that side, in a typical close view."""
    smallest: float
    """The smallest diameter at which the part was seen, pixels."""
    inputs: str = "rgb"
    """Or depth, or rgbd."""
    crowded: bool = False
    """Whether a view could show several parts."""


@dataclass(frozen=True)
class Maps:
    """One view's outputs, on a grid of (h, w) cells."""

    mask: np.ndarray
    """(h, w) chance that the part is visible here."""
    centre: np.ndarray
    """(h, w, 2) each cell's vote for the part's centre, in the view's pixels."""
    size: np.ndarray
    """(h, w) each cell's vote for the part's diameter, in the view's pixels."""
    surface: np.ndarray
    """(h, w, 3) the point of the part seen at the cell's centre, metres in the mesh's frame."""
    certainty: np.ndarray
    """(h, w) chance that `surface` is near the truth."""
    features: np.ndarray
    """(C,) a summary of the part's appearance."""
    part: np.ndarray | None = None
    """(h, w) which of the encoder's parts shows. One that has a single part does not say."""


def output_names(parts: int) -> list[str]:
    return list(Maps.__dataclass_fields__)[: None if parts > 1 else -1]


Network = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]
"""From `network_inputs` to one batched array for each of `output_names`."""


def warp_map(cells: np.ndarray, seen_in: View, view: View, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
    """A map (h, w) of the view `seen_in`, at the pixels (H, W) of another."""
    turn = seen_in.camera_from_view.T @ view.camera_from_view
    places = source_pixels(seen_in.lens.scaled(1 / STRIDE), turn, view.lens)
    return cv2.remap(cells.astype(np.float32), *places, cv2.INTER_LINEAR, None, border)


def network_inputs(
    frame: np.ndarray, camera: Camera, views: Sequence[View], depth: np.ndarray | None = None, inputs: str = "rgb"
) -> dict[str, np.ndarray]:
    """The graph's inputs, for views of one size."""
    return {
        **({} if inputs == "depth" else {"frame": np.ascontiguousarray(frame)}),
        "camera": np.array([camera.fx, camera.fy, camera.cx, camera.cy, *camera.distortion], np.float32),
        "views": np.array([view.ray_from_pixel for view in views], np.float32),
        "rows": np.arange(views[0].lens.height, dtype=np.float32),
        "columns": np.arange(views[0].lens.width, dtype=np.float32),
        **({} if inputs == "rgb" or depth is None else {"depth": np.ascontiguousarray(depth, np.float32)}),
    }
