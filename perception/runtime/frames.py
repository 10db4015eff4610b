"""A camera's frame, with the two things that must not be guessed about it: its colour order and its timestamp."""

import time as clock
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from perception.errors import require
from perception.formats.colour_order import COLOUR_ORDERS
from perception.geometry.camera import Camera


@dataclass(frozen=True, eq=False)
class CameraFrame:
    """One image as the camera delivered it, at any resolution."""

    pixels: np.ndarray
    """(H, W, C) uint8, or (H, W) for grey."""
    order: str
    """rgb, bgr, rgba, bgra or grey. OpenCV gives bgr."""
    time: float = field(default_factory=clock.monotonic)
    """When the frame arrived, in seconds. The default is the present, by `time.monotonic`."""
    stretched: bool = False
    """Whether it is the whole calibrated image resized to another aspect ratio, rather than a crop of it."""
    depth: np.ndarray | None = None
    """(H, W) metres along z, registered to the pixels, and 0, inf or NaN where unknown."""

    def __post_init__(self) -> None:
        require(
            self.order in COLOUR_ORDERS,
            f"The colour order is {self.order!r}. Choose among {', '.join(COLOUR_ORDERS)}.",
        )
        pixels = np.asarray(self.pixels)
        channels = COLOUR_ORDERS[self.order].channels
        is_image = pixels.dtype == np.uint8 and pixels.ndim in (2, 3) and pixels.size > 0
        given_channels = pixels.shape[2] if pixels.ndim == 3 else 1
        require(
            is_image and given_channels == channels,
            f"The frame is {pixels.dtype} {pixels.shape}. For {self.order}, give (height, width, {channels}) uint8.",
        )
        require(np.isfinite(self.time), f"The frame's time is {self.time}. Give seconds.")
        if self.depth is not None:
            depth = np.asarray(self.depth)
            require(
                depth.dtype.kind == "f" and depth.shape == pixels.shape[:2],
                f"The depth is {depth.dtype} {depth.shape}. Give metres as floats, in the shape {pixels.shape[:2]}.",
            )

    @cached_property
    def rgb(self) -> np.ndarray:
        """The image as (H, W, 3) uint8 RGB."""
        pixels = np.asarray(self.pixels)
        conversion = COLOUR_ORDERS[self.order].to_rgb
        return pixels if conversion is None else cv2.cvtColor(pixels, conversion)

    def scaled_intrinsics(self, camera: Camera) -> Camera:
        """Scales the intrinsics of the calibrated `camera` to this frame's resolution."""
        height, width = self.rgb.shape[:2]
        require(
            self.stretched or camera.has_aspect_ratio_of(width, height),
            f"The frame is {width}x{height}, and the camera was calibrated at {camera.width}x{camera.height}, which is "
            "another shape. Cameras crop when they change shape, so calibrate at this size. If you resized the frame "
            "yourself, say stretched=True.",
        )
        return camera.resized(width, height)
