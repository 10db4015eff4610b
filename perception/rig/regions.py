"""An image's ninths, for saying where a view is missing."""

import numpy as np

_NAMES = ("top left", "top", "top right", "left", "middle", "right", "bottom left", "bottom", "bottom right")


def regions_of(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """(N,) from 0 to 8, row by row, for pixels (N, 2)."""
    return (pixels * 3 // (width, height)).clip(0, 2).astype(int) @ (1, 3)


def region_names(chosen: np.ndarray) -> str:
    """`chosen` is (9,) bool."""
    return ", ".join(np.array(_NAMES)[chosen])
