"""Geometric augmentation: the random warps and patches that cut a training image from a frame or a photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from perception.data.augment import AugmentConfig
from perception.formats.bop import Frame

_BLACK_BORDER_PROB = 0.15
_CLOSE_VIEW_PROB = 0.7
_CLOSE_VIEW_ZOOM = 1.2
_CLOSE_VIEW_SHIFT = 0.12
_WIDE_VIEW_ZOOM = 1.7
_WIDE_VIEW_SHIFT = 0.35
_SMALLEST_PATCH = 0.1  # A fraction of the photo's longer side.
_PATCH_ZOOM_RANGE = 6  # The largest patch's side over the smallest's.


class WarpedFrame(NamedTuple):
    frame: Frame
    image_from_frame: np.ndarray
    """(2, 3) the similarity that cuts a training image from the frame."""


@dataclass(frozen=True)
class PhotoFrame(Frame):
    """A view of a photo, whose `depth` is rendered from its label."""

    sensor_depth: np.ndarray | None = None
    """(H, W) metres, as the camera measured it."""
    unlabelled_parts: frozenset[int] = frozenset()
    """The indices of the parts that it may show anywhere, since the photo has no label for them."""


class PhotoViews(NamedTuple):
    """Two labelled views of the part in one photo."""

    close: Frame
    """Framed like the crops from which the pose is estimated."""
    wide: Frame
    """At about the scale at which the part is detected."""


@dataclass(frozen=True)
class Warper:
    """Draws random similarity transforms, and cuts training images of `size` x `size` pixels with them."""

    size: int
    augment: AugmentConfig

    def warp_render(self, frame: Frame, rng: np.random.Generator) -> WarpedFrame:
        return WarpedFrame(frame, self.random_warp(_centre(frame), self.augment.zoom, self.augment.shift, rng))

    def warp_photo(self, photos: Sequence[PhotoViews], rng: np.random.Generator) -> WarpedFrame:
        """Picks one view of one of the photos, and a warp for it."""
        close, wide = photos[int(rng.integers(len(photos)))]
        if rng.random() < _CLOSE_VIEW_PROB:
            return WarpedFrame(close, self.random_warp(_centre(close), _CLOSE_VIEW_ZOOM, _CLOSE_VIEW_SHIFT, rng))
        return WarpedFrame(wide, self.random_warp(_centre(wide), _WIDE_VIEW_ZOOM, _WIDE_VIEW_SHIFT, rng))

    def random_warp(
        self, centre: np.ndarray, max_zoom: float, max_shift: float, rng: np.random.Generator, scale: float = 1.0
    ) -> np.ndarray:
        """Returns a (2, 3) `image_from_frame`: a random roll, zoom and shift.

        Args:
            centre: (2,) the pixel of the frame that goes to the centre of the image, before the shift.
            max_zoom: The largest factor, in or out.
            max_shift: The largest shift, as a fraction of the image's side.
            scale: Image pixels for each pixel of the frame, before the zoom.
        """
        draws = rng.uniform(-1, 1, 4)
        roll_deg = draws[0] * self.augment.roll_deg
        zoom = max_zoom ** draws[1]
        shift = draws[2:] * max_shift * self.size
        image_from_frame = cv2.getRotationMatrix2D(centre.tolist(), roll_deg, scale * zoom)
        image_from_frame[:, 2] += (self.size - 1) / 2 - centre + shift
        return image_from_frame

    def cut(self, pixels: np.ndarray, image_from_frame: np.ndarray, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
        """Returns (S, S, ...) from a frame's pixels (H, W, ...). `border` is an OpenCV border mode."""
        return cv2.warpAffine(pixels, image_from_frame, (self.size, self.size), borderMode=border)


def _centre(frame: Frame) -> np.ndarray:
    return (np.array([frame.camera.width, frame.camera.height]) - 1) / 2


def random_border(rng: np.random.Generator) -> int:
    """Returns an OpenCV border mode, which is seldom black.

    Black corners on every render would tell it from a photo. A few teach what lies past the edge of a frame.
    """
    return cv2.BORDER_CONSTANT if rng.random() < _BLACK_BORDER_PROB else cv2.BORDER_REPLICATE


def random_patch(rgb: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Returns (size, size, 3) from a random place in a photo, at any zoom that the encoder meets.

    A photo that is no larger than `size` is taken whole.
    """
    height, width = rgb.shape[:2]
    min_side = size if min(height, width) <= size else size // 2
    drawn_side = int(max(height, width) * _SMALLEST_PATCH * _PATCH_ZOOM_RANGE ** rng.random())
    side = min(height, width, max(min_side, drawn_side))
    top = rng.integers(height - side + 1)
    left = rng.integers(width - side + 1)
    return resize_patch(rgb[top : top + side, left : left + side], size)


def resize_patch(patch: np.ndarray, size: int) -> np.ndarray:
    """Resizes a square patch to (size, size, 3), with little aliasing."""
    if len(patch) > 1.5 * size:
        # Halving is the one reduction that INTER_AREA does fast.
        doubled = cv2.resize(patch, (2 * size, 2 * size))
        return cv2.resize(doubled, (size, size), interpolation=cv2.INTER_AREA)
    return cv2.resize(patch, (size, size))
