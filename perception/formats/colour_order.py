"""The channel orders in which cameras deliver 8-bit images, and how each is converted to RGB."""

from typing import NamedTuple

import cv2
import numpy as np


class ColourOrder(NamedTuple):
    channels: int
    to_rgb: int | None
    """The code for `cv2.cvtColor`, or None if the pixels are RGB already."""


COLOUR_ORDERS: dict[str, ColourOrder] = {
    "rgb": ColourOrder(3, None),
    "bgr": ColourOrder(3, cv2.COLOR_BGR2RGB),
    "rgba": ColourOrder(4, cv2.COLOR_RGBA2RGB),
    "bgra": ColourOrder(4, cv2.COLOR_BGRA2RGB),
    "grey": ColourOrder(1, cv2.COLOR_GRAY2RGB),
}


def to_eight_bits(image: np.ndarray) -> np.ndarray:
    """Scales an image by the range that it uses. Pillow's own conversion would clip it to white."""
    brightest = image.max()
    if image.dtype.kind == "f":
        scale = 255 if brightest <= 1 else 1
        return np.rint(np.nan_to_num(image) * scale).clip(0, 255).astype(np.uint8)
    # Industrial cameras leave the top bits of 16 empty.
    used_bits = next((bits for bits in (8, 10, 12) if brightest < 2**bits), 16)
    return (image >> (used_bits - 8)).astype(np.uint8)
