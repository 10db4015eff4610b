"""One part found in a frame, and its place among others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.views import View
from perception.runtime.pose.contour import Correspondences
from perception.runtime.pose.maps import STRIDE

UNCLAIMED = 65535
"""In an instance map: on some part, though on none whose pose was found."""
_SAME_PART = 0.5  # Share of a mask that surer ones may cover.


@lru_cache(maxsize=2)
def _frame_rays(camera: Camera) -> np.ndarray:
    return camera.rays(pixel_centres((camera.height, camera.width))).astype(np.float32)


def map_to_frame(cells: np.ndarray, view: View, camera: Camera, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
    """A view's map (h, w), at the pixels (H, W) of the frame that it was cut from."""
    seen = cv2.transform(_frame_rays(camera), view.lens.scaled(1 / STRIDE).matrix @ view.camera_from_view.T)
    places = cv2.divide(seen[..., :2], np.maximum(seen[..., [2, 2]], 1e-6)).clip(-9, 9999)
    return cv2.remap(cells.astype(np.float32), places, None, cv2.INTER_LINEAR, None, border)


@dataclass(frozen=True)
class Estimate:
    camera_from_part: np.ndarray
    """(4, 4), metres, of the mesh in its own origin and axes."""
    confidence: float
    """0 to 1: how much of the part is seen and agrees with the pose. Not a calibrated probability."""
    object_id: int
    correspondences: Correspondences
    camera: Camera

    @property
    def view(self) -> View:
        """A close view of the part."""
        return self.correspondences.view

    @cached_property
    def mask_chances(self) -> np.ndarray:
        """(H, W) float32: the close view's mask, carried back to the frame."""
        return map_to_frame(self.correspondences.mask, self.view, self.camera)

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


def instance_map(estimates: Sequence[Estimate], camera: Camera, parts: np.ndarray | None = None) -> np.ndarray:
    """(H, W) uint16: N where the Nth estimate shows, UNCLAIMED on the rest of `parts` (H, W) bool, and 0 elsewhere."""
    labels, best = np.zeros((camera.height, camera.width), np.uint16), np.zeros((camera.height, camera.width))
    total = np.zeros_like(best)
    for number, estimate in enumerate(estimates, 1):
        labels[estimate.mask_chances > best] = number
        best, total = np.maximum(best, estimate.mask_chances), total + estimate.mask_chances
    labels[total <= 0.5] = 0  # Where two parts meet, each has half the chance.
    if parts is not None:
        labels[parts & (labels == 0)] = UNCLAIMED
    return labels
