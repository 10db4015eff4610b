"""The channel orders in which cameras deliver 8-bit images, and how each is converted to RGB."""

from typing import NamedTuple

import cv2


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
