"""One part found in a frame, and its place among others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from perception.geometry.camera import Camera, cell_centres
from perception.geometry.views import View
from perception.runtime.contour import Matches
from perception.runtime.maps import STRIDE

_SAME_PART = 0.5  # Share of a mask that surer ones may cover.


@lru_cache(maxsize=2)
def _frame_rays(camera: Camera) -> np.ndarray:
    return camera.rays(cell_centres((camera.height, camera.width))).astype(np.float32)


@dataclass(frozen=True)
class Estimate:
    camera_from_part: np.ndarray
    """(4, 4), metres, of the mesh in its own origin and axes."""
    confidence: float
    """0 to 1: how much of the part is seen and agrees with the pose. Not a calibrated probability."""
    object_id: int
    matches: Matches
    camera: Camera

    @property
    def view(self) -> View:
        """A close view of the part."""
        return self.matches.view

    @cached_property
    def mask_chances(self) -> np.ndarray:
        """(H, W) float32: the close view's mask, carried back to the frame."""
        cells_from_ray = self.view.lens.scaled(1 / STRIDE).matrix @ self.view.camera_from_view.T
        seen = cv2.transform(_frame_rays(self.camera), cells_from_ray)
        places = cv2.divide(seen[..., :2], np.maximum(seen[..., [2, 2]], 1e-6)).clip(-9, 9999)
        return cv2.remap(self.matches.mask.astype(np.float32), places, None, cv2.INTER_LINEAR)

    @property
    def mask(self) -> np.ndarray:
        """(H, W) bool: where the part is visible in the frame."""
        return self.mask_chances > 0.5


def distinct(estimates: Iterable[Estimate]) -> list[Estimate]:
    """The surest first, without those that mostly claim pixels which surer ones have."""
    kept: list[Estimate] = []
    taken: np.ndarray | bool = False
    for estimate in sorted(estimates, key=lambda it: -it.confidence):
        mask = estimate.mask
        if (mask & taken).sum() < _SAME_PART * mask.sum():
            kept.append(estimate)
            taken = taken | mask
    return kept


def instance_map(estimates: Sequence[Estimate], camera: Camera) -> np.ndarray:
    """(H, W) uint16: 1 where the first estimate shows, 2 where the second does, and so on; 0 elsewhere."""
    labels, best = np.zeros((camera.height, camera.width), np.uint16), np.zeros((camera.height, camera.width))
    total = np.zeros_like(best)
    for number, estimate in enumerate(estimates, 1):
        labels[estimate.mask_chances > best] = number
        best, total = np.maximum(best, estimate.mask_chances), total + estimate.mask_chances
    return labels * (total > 0.5)  # Where two parts meet, each has half the chance.
