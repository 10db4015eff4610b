"""A pose of the part in a photo, and the dense labels that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor

from perception.data.photos import Photo
from perception.data.warps import PhotoFrame, PhotoViews
from perception.formats.bop import Frame, Instance
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import crop_view, cut_depth, cut_view
from perception.runtime.pose.maps import InputSpec, warp_map

_WIDE_VIEW_ZOOM = 0.42
_VISIBLE_THRESHOLD = 0.3


@dataclass(frozen=True)
class PseudoLabel:
    """The teacher's estimate in one photo, which may be wrong."""

    photo_index: int
    camera_from_part: np.ndarray
    """(4, 4)"""
    confidence: float
    """From 0 to 1: how well the posed mesh explains the network's output."""
    mask: np.ndarray
    """(h, w) the probability that the part is visible, over the crop around this pose, at any stride."""
    hard_negatives: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    """(N, 4) false detections in the photo: x, y and apparent diameter, in pixels, and the confidence."""
    part_index: int = 0
    """Among the encoder's parts."""

    def to_stored(self) -> tuple[int | float | Tensor, ...]:
        """Returns the fields as a checkpoint holds them. As in the first release, the first part has no index."""
        fields = (
            self.photo_index,
            torch.tensor(self.camera_from_part),
            self.confidence,
            torch.tensor(self.mask),
            torch.tensor(self.hard_negatives),
        )
        return (*fields, self.part_index) if self.part_index else fields

    @classmethod
    def from_stored(
        cls,
        photo_index: int,
        camera_from_part: Tensor,
        confidence: float,
        mask: Tensor,
        hard_negatives: Tensor,
        part_index: int = 0,
    ) -> Self:
        return cls(photo_index, camera_from_part.numpy(), confidence, mask.numpy(), hard_negatives.numpy(), part_index)


def labelled_views(
    photo: Photo,
    camera_from_part: np.ndarray,
    mask: np.ndarray,
    part: Part,
    input_spec: InputSpec,
    ignored: np.ndarray | None = None,
    unlabelled_parts: frozenset[int] = frozenset(),
) -> PhotoViews:
    """Cuts a close and a wide view of the part from a photo, with depth and masks rendered from its pose.

    Both are twice the training size, which leaves room to rotate and shift them.

    Args:
        mask: (h, w) the probability that the part is visible, in the crop around the pose.
        ignored: (H, W) bool: where the photo may show other parts, which must not be taught as background.
        unlabelled_parts: As in `PhotoFrame`.
    """
    centre = transform(camera_from_part, part.centre)
    crop = crop_view(centre, part.diameter, input_spec.size, input_spec.span)
    side = 2 * input_spec.size

    def labelled_view(zoom: float) -> Frame:
        view = replace(crop, intrinsics=Camera.centred(side, side, crop.intrinsics.fx * zoom))
        view_from_part = view.view_from_camera @ camera_from_part
        depth = draw_depth(part, view_from_part, view.intrinsics).astype(np.float32)
        silhouette = depth > 0
        visible_prob = warp_map(mask, crop, view, cv2.BORDER_REPLICATE)
        visible = silhouette & (visible_prob > _VISIBLE_THRESHOLD)
        unsure = silhouette
        if ignored is not None:
            unsure = silhouette | (cut_view(ignored.astype(np.uint8), photo.camera, view, supersampling=1) > 0)
        # What is in an instance's mask and not visible gets no weight in the loss.
        instance = Instance(part.object_id, view_from_part, unsure, visible)
        rgb = cut_view(photo.rgb, photo.camera, view)
        sensor_depth = None if photo.depth is None else cut_depth(photo.depth, photo.camera, view)
        return PhotoFrame(
            rgb, depth, view.intrinsics, [instance], sensor_depth=sensor_depth, unlabelled_parts=unlabelled_parts
        )

    return PhotoViews(close=labelled_view(1.0), wide=labelled_view(_WIDE_VIEW_ZOOM))


def silhouette_with_margin(photo: Photo, label: PseudoLabel, parts: Sequence[Part]) -> np.ndarray:
    """Returns (H, W) bool: the pixels of the labelled part, with room for the error of its pose."""
    silhouette = draw_depth(parts[label.part_index].coarse, label.camera_from_part, photo.camera) > 0
    kernel_side = 3 + int(0.25 * np.sqrt(silhouette.sum()))
    return cv2.dilate(silhouette.astype(np.uint8), np.ones((kernel_side, kernel_side), np.uint8)) > 0
