"""Scores predicted masks against the visible masks of a BOP scene."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from perception.formats.images import read_image


def read_mask(path: Path) -> np.ndarray:
    """(H, W) bool."""
    return read_image(path)[..., 0] > 0


def mask_score(visible_ious: Sequence[float], silhouette_iou: float) -> tuple[float, Literal["visible", "silhouette"]]:
    """A scene's mask IoU, and the kind of mask that it is of.

    Many scenes store no masks. The silhouette of the posed mesh is then the only mask that can be compared.
    """
    if visible_ious:
        return float(np.mean(visible_ious)), "visible"
    return silhouette_iou, "silhouette"
