"""The result of pose estimation for one instance, and the suppression and segmentation of several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.raster import draw_depth
from perception.geometry.views import View
from perception.runtime.pose.maps import map_intrinsics

UNCLAIMED = 65535
"""The label, in an instance map, of foreground pixels that belong to no instance with a pose."""

_MAX_MASK_OVERLAP = 0.5  # The fraction of a mask that more confident ones must cover for it to be a duplicate.


@dataclass(frozen=True)
class Correspondences:
    """The network's 2D-3D correspondences from one or more crops, all expressed in the first crop's view."""

    view: View
    mask: np.ndarray
    """(h, w) the probability that the part is visible, over the view, at the stride that the network gives."""
    points: np.ndarray
    """(N, 3) model points, in metres in the mesh's frame."""
    pixels: np.ndarray
    """(N, 2) where the view shows them."""
    weights: np.ndarray
    """(N,) They are averaged over the crops, so they sum to at most 1 for each feature-map pixel."""
    inlier_threshold: float
    """The largest reprojection error of an inlier, in the view's pixels."""
    amodal_mask: np.ndarray | None = None
    """Like `mask`, with the part's hidden pixels too. None if the encoder does not predict it."""


@dataclass(frozen=True)
class Estimate:
    """One instance of a part, with its pose in one frame."""

    camera_from_part: np.ndarray
    """(4, 4) in metres: the pose of the mesh in its own origin and axes."""
    confidence: float
    """From 0 to 1: the probability that the pose is right. For an encoder with no calibration, the `inlier_score`."""
    object_id: int
    correspondences: Correspondences
    """What the pose was solved from."""
    camera: Camera
    """The frame's intrinsics."""
    used_depth: bool = False
    """Whether the pose was fitted to measured depth."""
    depth_conflict: str | None = None
    """If the frame's depth was left out because it disagrees with the image: how it does."""
    inlier_score: float = 1.0
    """From 0 to 1: how much of the part is visible and agrees with the pose."""

    @property
    def view(self) -> View:
        """The view of a crop around the part."""
        return self.correspondences.view

    @cached_property
    def mask_probability(self) -> np.ndarray:
        """(H, W) float32: the crop's predicted mask, warped back to the frame."""
        return map_to_frame(self.correspondences.mask, self.view, self.camera)

    @property
    def mask(self) -> np.ndarray:
        """(H, W) bool: where the part is visible in the frame."""
        return self.mask_probability > 0.5


@lru_cache(maxsize=2)
def _frame_rays(camera: Camera) -> np.ndarray:
    return camera.rays(pixel_centres((camera.height, camera.width))).astype(np.float32)


def map_to_frame(feature_map: np.ndarray, view: View, camera: Camera, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
    """Resamples a view's feature map (h, w) at the pixels (H, W) of the frame that the view was cut from."""
    map_from_ray = map_intrinsics(feature_map, view).matrix @ view.camera_from_view.T
    homogeneous = cv2.transform(_frame_rays(camera), map_from_ray)
    # Rays that point away from the view get coordinates outside the map, but within the range that remap takes.
    depths = np.maximum(homogeneous[..., [2, 2]], 1e-6)
    positions = cv2.divide(homogeneous[..., :2], depths).clip(-9, 9999)
    return cv2.remap(feature_map.astype(np.float32), positions, None, cv2.INTER_LINEAR, None, border)


def most_confident_first(estimates: Iterable[Estimate]) -> list[Estimate]:
    return sorted(estimates, key=lambda estimate: -estimate.confidence)


def _explained_mask(estimate: Estimate, part: Part) -> np.ndarray:
    """(H, W) bool: the visible mask, within the posed mesh. In a pile, the mask alone often takes in a neighbour."""
    if estimate.correspondences.amodal_mask is None:  # Earlier encoders keep their results.
        return estimate.mask
    view = estimate.view
    view_from_part = view.view_from_camera @ estimate.camera_from_part
    silhouette = draw_depth(part.coarse, view_from_part, view.intrinsics) > 0
    with_margin = cv2.dilate(silhouette.astype(np.uint8), np.ones((3, 3), np.uint8))
    return map_to_frame(estimate.correspondences.mask * with_margin, view, estimate.camera) > 0.5


def suppress_duplicates(estimates: Iterable[Estimate], parts: Sequence[Part]) -> list[Estimate]:
    """Non-maximum suppression by masks. Returns the estimates that are kept, the most confident first."""
    parts_by_id = {part.object_id: part for part in parts}
    kept = []
    covered: np.ndarray | bool = False
    for estimate in most_confident_first(estimates):
        mask = _explained_mask(estimate, parts_by_id[estimate.object_id])
        if (mask & covered).sum() < _MAX_MASK_OVERLAP * mask.sum():
            kept.append(estimate)
            covered = covered | mask
    return kept


def instance_map(estimates: Sequence[Estimate], camera: Camera, foreground: np.ndarray | None = None) -> np.ndarray:
    """Returns an instance segmentation (H, W) uint16, in which the estimates are numbered from 1.

    Other pixels are UNCLAIMED if they are in the `foreground`, (H, W) bool, and otherwise 0.
    """
    shape = (camera.height, camera.width)
    labels = np.zeros(shape, np.uint16)
    highest_probability = np.zeros(shape)
    total_probability = np.zeros(shape)
    for number, estimate in enumerate(estimates, 1):
        probability = estimate.mask_probability
        labels[probability > highest_probability] = number
        highest_probability = np.maximum(highest_probability, probability)
        total_probability += probability
    labels[total_probability <= 0.5] = 0  # The total, since where two parts meet each has half of the probability.
    if foreground is not None:
        labels[foreground & (labels == 0)] = UNCLAIMED
    return labels
