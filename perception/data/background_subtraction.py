"""What a fixed camera gives away with no labels: its static background, and what has moved in each photo."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

_MIN_PHOTOS = 4  # The median of fewer keeps what moves.
_MIN_DIFFERENCE = 8.0  # Grey levels by which a foreground pixel differs from the background.
_NOISE_MULTIPLE = 5.0  # It also differs by this many times the typical difference.
_MAX_TYPICAL_DIFFERENCE = 6.0  # Grey levels. If most pixels differ by more, the camera or the scene moves.
_MIN_BLOB_FRACTION = 0.15  # Of the strongest blob's summed difference. Weaker ones are flicker.


class StaticScene(NamedTuple):
    background: np.ndarray
    """(H, W, 3) uint8: the median of the photos, at one photo's exposure."""
    foreground: np.ndarray
    """(H, W) bool: where that photo differs from it."""


def subtract_background(images: Sequence[np.ndarray]) -> list[StaticScene] | None:
    """Splits each of one camera's images (H, W, 3) uint8. Returns None if they have no static background."""
    if len(images) < _MIN_PHOTOS:
        return None
    stack = np.array(images, np.float32)
    # Auto exposure and white balance give each image its own gains.
    gains = np.median((stack + 1) / (np.median(stack, axis=0) + 1), axis=(1, 2), keepdims=True)
    backgrounds = (np.median(stack / gains, axis=0) * gains).clip(0, 255)
    differences = np.abs(stack - backgrounds).max(axis=3)
    typical_difference = float(np.median(differences))
    if typical_difference > _MAX_TYPICAL_DIFFERENCE:
        return None

    # Edges and flickering lights differ in every photo, so each pixel has its own threshold.
    pixel_noise = np.maximum(np.median(differences, axis=0), typical_difference)
    thresholds = np.maximum(_MIN_DIFFERENCE, _NOISE_MULTIPLE * pixel_noise)
    return [
        StaticScene(background.round().astype(np.uint8), _strong_blobs(difference, thresholds))
        for background, difference in zip(backgrounds, differences, strict=True)
    ]


def _strong_blobs(difference: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Returns (H, W) bool. Closing fills the parts of an object that have the background's colour."""
    changed = cv2.medianBlur((difference > thresholds).astype(np.uint8), 3)
    closed = cv2.morphologyEx(changed, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    count, blob_ids = cv2.connectedComponents(closed)
    strengths = np.bincount(blob_ids.ravel(), difference.ravel(), count)
    strengths[0] = 0
    return (strengths > _MIN_BLOB_FRACTION * strengths.max())[blob_ids]
