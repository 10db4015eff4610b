"""A camera's frame, with what must not be guessed about it: its colour order and its time."""

import time as clock
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera

_ORDERS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "grey": (1, cv2.COLOR_GRAY2RGB),
}


@dataclass(frozen=True, eq=False)
class CameraFrame:
    pixels: np.ndarray
    """(H, W, C) uint8, or (H, W) for grey."""
    order: str
    """rgb, bgr, rgba, bgra or grey. OpenCV gives bgr."""
    time: float = field(default_factory=clock.monotonic)
    """When it arrived, in seconds. By default now, by `time.monotonic`."""
    stretched: bool = False
    """Whether it is the calibrated image resized to another shape, and not a crop of it."""

    def __post_init__(self) -> None:
        require(self.order in _ORDERS, f"The colour order is {self.order!r}. Choose among {', '.join(_ORDERS)}.")
        pixels, channels = np.asarray(self.pixels), _ORDERS[self.order][0]
        require(
            pixels.dtype == np.uint8 and pixels.ndim > 1 and pixels.size and (pixels.shape[2:] or (1,)) == (channels,),
            f"The frame is {pixels.dtype} {pixels.shape}. For {self.order}, give (height, width, {channels}) uint8.",
        )
        require(np.isfinite(self.time), f"The frame's time is {self.time}. Give seconds.")

    @cached_property
    def rgb(self) -> np.ndarray:
        code = _ORDERS[self.order][1]
        return np.asarray(self.pixels) if code is None else cv2.cvtColor(np.asarray(self.pixels), code)

    def lens(self, camera: Camera) -> Camera:
        """The calibrated `camera`, at this frame's size."""
        height, width = self.rgb.shape[:2]
        require(
            self.stretched or camera.has_shape_of(width, height),
            f"The frame is {width}x{height}, and the camera was calibrated at {camera.width}x{camera.height}, which is "
            "another shape. Cameras crop when they change shape, so calibrate at this size. If you resized the frame "
            "yourself, say stretched=True.",
        )
        return camera.resized(width, height)
