"""Training images with the pose encoder's dense targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from perception.data.hooks import Background, BatchHook, Occluder
from perception.data.warps import WarpedFrame, Warper, random_border
from perception.encoder.depth import depth_planes
from perception.encoder.targets import blank_targets, dense_targets, to_feature_map
from perception.formats.bop import Frame
from perception.geometry.part import Part

Sample = dict[str, np.ndarray]
"""One image's arrays by name. A labelled one also has the keys of `dense_targets`.

    image: (S, S, 3) uint8 RGB.
    mask_weight: (h, w) the weight of the mask loss at each feature-map pixel.
    rendered: () bool, which is False for an image that was cut from a photo.
    depth, focal: Only for an encoder that sees depth. See `depth_sample`.
"""


def depth_sample(
    frame: Frame, depth: np.ndarray, image_from_frame: np.ndarray, size: int, border: int = cv2.BORDER_REPLICATE
) -> Sample:
    """Returns an image's `depth` (2, S, S), as `depth_planes` encodes it, and its `focal` length () in pixels.

    Args:
        depth: (H, W) the frame's depth in metres, with any sensor noise.
        image_from_frame: (2, 3) the similarity that cuts the image.
    """
    planes = depth_planes(torch.from_numpy(depth)).numpy()
    warped_planes = cv2.warpAffine(planes, image_from_frame, (size, size), borderMode=border)
    zoom = np.hypot(*image_from_frame[0, :2])
    return {"depth": warped_planes.transpose(2, 0, 1), "focal": np.array(frame.camera.fx * zoom, np.float32)}


def plain_sample(frame: Frame, parts: Sequence[Part]) -> Sample:
    """Returns a frame and its targets with no augmentation, for validation."""
    targets = dense_targets(frame, parts, np.eye(2, 3), _visible_mask(frame))
    return {"image": frame.rgb, "mask_weight": np.ones_like(targets["mask"]), **targets}


def negative_sample(image: np.ndarray) -> Sample:
    """Labels a patch (S, S, 3) of a photo as all background."""
    targets = blank_targets(to_feature_map(np.zeros(image.shape[:2], np.float32)))
    return {"image": image, "mask_weight": np.ones_like(targets["mask"]), "rendered": np.array(False), **targets}


@dataclass(frozen=True)
class SampleMaker:
    """Cuts a labelled image from a frame, and composites it with the hooks' background and occluder."""

    parts: Sequence[Part]
    warper: Warper
    hooks: Sequence[BatchHook]
    range_width: float
    """The fraction of each augmentation's range that the curriculum allows so far."""

    def make(self, warped: WarpedFrame, rng: np.random.Generator, *, is_rendered: bool) -> Sample:
        frame, image_from_frame = warped
        image = self.warper.cut(frame.rgb, image_from_frame, random_border(rng))
        visible = self.warper.cut(_visible_mask(frame), image_from_frame)

        background = self._background(is_rendered, rng)
        mask_weight = self._mask_weight(warped, visible, background, is_rendered)
        part_gain = self.warper.augment.part_gain ** rng.uniform(-1, 1)
        foreground = cv2.convertScaleAbs(image, alpha=part_gain)
        image = _blend(foreground, image if background is None else background.rgb, visible)

        occluder = self._occluder(visible, rng)
        if occluder is not None:
            image = _blend(occluder.rgb, image, occluder.alpha)
            visible = visible * (1 - occluder.alpha)

        targets = dense_targets(frame, self.parts, image_from_frame, visible)
        return {"image": image, "mask_weight": mask_weight, "rendered": np.array(is_rendered), **targets}

    def _background(self, is_rendered: bool, rng: np.random.Generator) -> Background | None:
        for hook in self.hooks:
            background = hook.background(self.warper.size, is_rendered, rng)
            if background is not None:
                return background
        return None

    def _occluder(self, visible: np.ndarray, rng: np.random.Generator) -> Occluder | None:
        for hook in self.hooks:
            occluder = hook.occluder(visible, self.range_width, rng)
            if occluder is not None:
                return occluder
        return None

    def _mask_weight(
        self, warped: WarpedFrame, visible: np.ndarray, background: Background | None, is_rendered: bool
    ) -> np.ndarray:
        """Returns (h, w) weights, which are lower where the label "background" may be wrong."""
        mask = to_feature_map(visible)
        weight = np.ones_like(mask)
        if background is not None:
            near_part = cv2.dilate(mask, np.ones((3, 3), np.uint8)) > 0
            weight[~near_part] = background.weight
        elif not is_rendered:
            # The teacher may have missed the part there, or something may cover it.
            instance = warped.frame.instances[0]
            uncertain = instance.mask & ~instance.visible
            weight -= to_feature_map(self.warper.cut(uncertain.astype(np.float32), warped.image_from_frame))
        return weight


def _visible_mask(frame: Frame) -> np.ndarray:
    """Returns (H, W) float32, which is 1 on any part."""
    mask = np.zeros(frame.depth.shape, np.float32)
    for instance in frame.instances:
        mask = mask + instance.visible
    return mask


def _blend(front: np.ndarray, back: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(front, back, alpha, 1 - alpha)
