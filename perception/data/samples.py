"""Training images with the pose encoder's dense targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from perception.data.compositing import blend, cast_shadow, lens_blur
from perception.data.depth_noise import DepthNoiseConfig, sense_depth
from perception.data.hooks import Background, BatchHook, Occluder
from perception.data.warps import PhotoFrame, WarpedFrame, Warper, random_border
from perception.encoder.depth import depth_planes
from perception.encoder.targets import blank_targets, dense_targets
from perception.formats.bop import Frame
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.runtime.pose.maps import to_feature_map

Sample = dict[str, np.ndarray]
"""One image's arrays by name. A labelled one also has the keys of `dense_targets`.

    image: (S, S, 3) uint8 RGB.
    mask_weight: (h, w) the weight of the mask loss at each feature-map pixel.
    unlabelled_parts: (P,) bool, the parts that the image may show without a label. Validation images lack it.
    rendered: () bool, which is False for an image that was cut from a photo.
    depth, focal: Only for an encoder that sees depth. See `depth_sample`.
"""

DEFAULT_FOCAL = 600.0
"""Pixels. That of a VGA camera, for a training without photos."""

_MIN_CROP_SPAN = 0.66  # The part's apparent diameter over the image's side, in an image that counts as a crop.
_MAX_CROP_OFFSET = 0.17  # Of its centre from the middle, over that side.
_SHARP_DISTANCE = 0.25  # Metres. A render in which the part looks larger than in a photo from here is blurred more.
_OCCLUDER_GAP = (0.05, 0.5)  # Diameters between a pasted occluder and the part's centre, beyond the part's radius.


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


@dataclass(frozen=True)
class SampleMaker:
    """Cuts a labelled image from a frame, and composites it with the hooks' background and occluder."""

    parts: Sequence[Part]
    warper: Warper
    hooks: Sequence[BatchHook]
    range_width: float
    """The fraction of each augmentation's range that the curriculum allows so far."""
    depth_noise: DepthNoiseConfig | None = None
    """Only for an encoder that sees depth."""
    has_instance_masks: bool = True
    """Whether the encoder predicts them. One that does not is trained on the images that it began with."""
    photo_focal: float = DEFAULT_FOCAL
    """The focal length of the robot's camera, in pixels."""

    def make(self, warped: WarpedFrame, rng: np.random.Generator, *, is_rendered: bool) -> Sample:
        frame, image_from_frame = warped
        image = self.warper.cut(frame.rgb, image_from_frame, random_border(rng))
        visible = self.warper.cut(_visible_mask(frame), image_from_frame)

        background = self._background(is_rendered, rng)
        mask_weight = self._mask_weight(warped, visible, background, is_rendered)
        part_gain = self.warper.augment.part_gain ** rng.uniform(-1, 1)
        foreground = cv2.convertScaleAbs(image, alpha=part_gain)
        if background is not None:
            image = background.rgb
            if self.has_instance_masks:
                image = cast_shadow(image, visible, self.warper.augment.contact_shadow, rng)
        image = blend(foreground, image, visible)

        occluder = self._occluder(visible, rng)
        if occluder is not None:
            image = blend(occluder.rgb, image, occluder.alpha)
            visible = visible * (1 - occluder.alpha)

        instance_masks = None
        if self.has_instance_masks:
            instance_masks = self._instance_masks(warped, occluder, is_rendered)
            if is_rendered:
                image = lens_blur(image, self._max_lens_blur(warped), rng)
        targets = dense_targets(frame, self.parts, image_from_frame, visible, instance_masks)
        sample = {"image": image, "mask_weight": mask_weight, "rendered": np.array(is_rendered), **targets}
        photo = frame if isinstance(frame, PhotoFrame) else None
        sample["unlabelled_parts"] = self._unlabelled_parts(background or photo, occluder)
        if self.depth_noise is not None:
            sample |= self._depth(warped, occluder, self.depth_noise, rng)
        return sample

    def make_negative(self, patch: Background) -> Sample:
        """Labels a patch of a photo as all background."""
        targets = blank_targets(to_feature_map(np.zeros(patch.rgb.shape[:2], np.float32)))
        targets["instance_masks"][..., 2] = 255
        return {
            "image": patch.rgb,
            "mask_weight": np.full_like(targets["mask"], patch.weight),
            "unlabelled_parts": self._unlabelled_parts(patch),
            "rendered": np.array(False),
            **targets,
        }

    def _unlabelled_parts(self, *layers: PhotoFrame | Background | Occluder | None) -> np.ndarray:
        """Returns (P,) bool: the parts that any of an image's layers may show without a label."""
        is_unlabelled = np.zeros(len(self.parts), bool)
        for layer in layers:
            if layer is not None:
                is_unlabelled[list(layer.unlabelled_parts)] = True
        return is_unlabelled

    def _first_part(self, frame: Frame) -> tuple[Part, np.ndarray]:
        """The part of the frame's first instance, and its centre (3,) in the camera frame."""
        instance = frame.instances[0]
        part = next(part for part in self.parts if part.object_id == instance.object_id)
        return part, transform(instance.camera_from_part, part.centre)

    def _pixels_per_metre(self, warped: WarpedFrame) -> float:
        """In the image, at the first instance."""
        _, centre = self._first_part(warped.frame)
        return warped.frame.camera.fx * np.hypot(*warped.image_from_frame[0, :2]) / centre[2]

    def _instance_masks(self, warped: WarpedFrame, occluder: Occluder | None, is_rendered: bool) -> np.ndarray | None:
        """Returns that target, or None for an image in which the parts are not framed as in a crop."""
        frame, image_from_frame = warped
        size = self.warper.size
        masks = np.zeros((*frame.depth.shape, 3), np.uint8)
        masks[..., 2] = 255
        if frame.instances:
            part, centre = self._first_part(frame)
            offset = image_from_frame @ np.append(frame.camera.project(centre), 1) - (size - 1) / 2
            span = part.diameter * self._pixels_per_metre(warped) / size
            if span < _MIN_CROP_SPAN or np.abs(offset).max() > _MAX_CROP_OFFSET * size:
                return None
            instance = frame.instances[0]
            masks[..., 0] = instance.visible * np.uint8(255)
            # A photo's `mask` also holds what may be other parts.
            masks[..., 1] = (instance.mask if is_rendered else frame.depth > 0) * np.uint8(255)
        masks = self.warper.cut(masks, image_from_frame)
        if occluder is not None:
            masks[..., 0] = masks[..., 0] * (1 - occluder.alpha)
        return masks

    def _max_lens_blur(self, warped: WarpedFrame) -> float:
        """A crop of a small part enlarges the photo, and its blur with it."""
        if not warped.frame.instances:
            return self.warper.augment.lens_blur
        enlargement = self._pixels_per_metre(warped) / (self.photo_focal / _SHARP_DISTANCE)
        return self.warper.augment.lens_blur * max(1.0, enlargement)

    def _depth(
        self, warped: WarpedFrame, occluder: Occluder | None, noise: DepthNoiseConfig, rng: np.random.Generator
    ) -> Sample:
        """A pasted background changes only the colour, as a cloth would. A pasted occluder is a card in front."""
        frame, image_from_frame = warped
        is_photo = isinstance(frame, PhotoFrame)
        depth = frame.sensor_depth if isinstance(frame, PhotoFrame) else frame.depth
        assert depth is not None
        if occluder is not None and frame.instances:
            part, centre = self._first_part(frame)
            occluder_depth = centre[2] - part.diameter * (0.5 + rng.uniform(*_OCCLUDER_GAP))
            flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
            alpha = cv2.warpAffine(occluder.alpha, image_from_frame, depth.shape[::-1], flags=flags)
            depth = np.where(alpha > 0.5, np.float32(max(occluder_depth, centre[2] / 2)), depth)
        if not is_photo:
            depth = sense_depth(depth, frame.camera.fx, noise, rng)
        return depth_sample(frame, depth, image_from_frame, self.warper.size, random_border(rng))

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
