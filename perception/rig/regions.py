"""A 3 x 3 grid over the image, for telling the user where views are still missing."""

import numpy as np

_REGION_NAMES = ("top left", "top", "top right", "left", "middle", "right", "bottom left", "bottom", "bottom right")
NUM_REGIONS = len(_REGION_NAMES)


def region_indices(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Returns the region (N,) in which each of the pixels (N, 2) lies, numbered row by row from 0 to 8."""
    columns, rows = (pixels * 3 // (width, height)).clip(0, 2).astype(int).T
    return 3 * rows + columns


def region_names(is_chosen: np.ndarray) -> str:
    """Lists the regions of a (9,) bool mask, as in "top, top right"."""
    return ", ".join(np.array(_REGION_NAMES)[is_chosen])
