"""Cut-paste augmentation of whole frames: the rendered part and arm are pasted onto the photos' backgrounds."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from perception.adapt.context import FramePhaseContext
from perception.adapt.frame_pseudo_labels import FramePseudoLabel, is_on_what_moved
from perception.adapt.method import Method
from perception.data.config import PhotoConfig
from perception.data.frame_photos import FramePhoto
from perception.data.frames import LabelledFrame
from perception.data.hooks import FrameHook

_REMOVAL_MARGIN = 4  # Pixels around what is removed from a photo, for its soft edge and its shadow.
_REMOVAL_THRESHOLD = 0.3  # Of the teacher's mask.
_INPAINT_RADIUS = 3  # Pixels.
_FEATHER_SIGMA = 0.45  # Pixels.
_MAX_SHADOW_DARKNESS = 0.45
_SHADOW_OFFSET_X = (-0.2, 0.2)  # In widths of the part.
_SHADOW_OFFSET_Y = (-0.1, 0.6)  # A glossy table also mirrors the part below it.
_CAMOUFLAGE_PROB = 0.3
_CAMOUFLAGE_GAIN = (0.8, 1.25)


class RealBackgrounds(Method):
    """Removes the part and the arm from the photos, and uses what is left as backgrounds and as hard negatives."""

    aligns = False

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        self._config = config

    def frame_hook(self, phase: FramePhaseContext) -> FrameHook | None:
        if not phase.spec.keypoint_names:  # With no masks, nothing can be cut out.
            return None
        backgrounds = clean_backgrounds(phase.photos, phase.pseudo_labels)
        return _BackgroundHook(self._config, backgrounds, phase) if backgrounds else None


def clean_backgrounds(photos: Sequence[FramePhoto], labels: Sequence[FramePseudoLabel]) -> list[np.ndarray]:
    """Returns the photos (H, W, 3) without the part and the arm.

    With a fixed camera, whatever moved is replaced by the static background. What the teacher finds in the rest, such
    as the arm's base, is inpainted. Before the first pseudo-labelling round, only a fixed camera's photos are used.
    """
    if not labels:
        return [_without_what_moved(photo) for photo in photos if photo.moving_pixels is not None]

    # If the part is what moves, the teacher's detections elsewhere are false, and are worth keeping as negatives.
    has_arm = len(labels[0].keypoints) > 1
    on_what_moved = [is_on_what_moved(label.keypoints[0], photo) for photo, label in zip(photos, labels, strict=True)]
    part_moves = not has_arm or np.mean(on_what_moved) >= 0.5

    backgrounds = []
    for photo, label in zip(photos, labels, strict=True):
        masks = label.full_size_masks(photo.rgb.shape) > _REMOVAL_THRESHOLD
        if part_moves and photo.moving_pixels is not None:
            masks = masks[1:]
        to_remove = _grown(masks.sum(axis=0) > 0)
        backgrounds.append(cv2.inpaint(_without_what_moved(photo), to_remove, _INPAINT_RADIUS, cv2.INPAINT_TELEA))
    return backgrounds


def _without_what_moved(photo: FramePhoto) -> np.ndarray:
    if photo.scene is None:
        return photo.rgb
    return np.where(_grown(photo.scene.foreground)[..., None], photo.scene.background, photo.rgb)


def _grown(mask: np.ndarray) -> np.ndarray:
    side = 2 * _REMOVAL_MARGIN + 1
    return cv2.dilate(mask.astype(np.uint8), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))


class _BackgroundHook(FrameHook):
    def __init__(self, config: PhotoConfig, backgrounds: Sequence[np.ndarray], phase: FramePhaseContext) -> None:
        self._config = config
        self._backgrounds = backgrounds
        self._spec = phase.spec

    def labelled_photo(self, rng: np.random.Generator) -> LabelledFrame | None:
        """Returns a bare background, in which every keypoint is absent. The photo's depth would still show them."""
        if self._spec.inputs != "rgb" or rng.random() >= self._config.hard_negative_prob:
            return None
        count = len(self._spec.keypoint_names)
        return LabelledFrame(
            rgb=self._random_background(rng),
            depth=None,
            masks=np.zeros((count, self._spec.height, self._spec.width), np.float32),
            keypoints=np.full((count, 2), np.nan),
            is_known=np.ones(count, bool),
            labels=np.full(len(self._spec.label_names), np.nan),
            is_rendered=False,
        )

    def edit_render(self, frame: LabelledFrame, rng: np.random.Generator) -> LabelledFrame:
        if rng.random() >= self._config.background_prob:
            return frame
        background = self._random_background(rng).astype(np.float32)
        foreground = frame.rgb.astype(np.float32)
        part_mask = frame.masks[0]
        if part_mask.any():
            if rng.random() < _CAMOUFLAGE_PROB:
                foreground = _camouflaged(foreground, background, part_mask, rng)
            background *= _shadow(part_mask, rng)[..., None]
        alpha = cv2.GaussianBlur(frame.masks.max(axis=0), (3, 3), _FEATHER_SIGMA)[..., None]
        pasted = background + alpha * (foreground - background)
        return replace(frame, rgb=pasted.round().clip(0, 255).astype(np.uint8))

    def _random_background(self, rng: np.random.Generator) -> np.ndarray:
        return self._backgrounds[int(rng.integers(len(self._backgrounds)))]


def _camouflaged(
    foreground: np.ndarray, background: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Scales the part towards the colour behind it, so that it cannot be found by the contrast of pasting alone."""
    weights = mask[..., None] / mask.sum()
    wanted_colour = (background * weights).sum(axis=(0, 1)) * rng.uniform(*_CAMOUFLAGE_GAIN)
    gains = (wanted_colour + 1) / ((foreground * weights).sum(axis=(0, 1)) + 1)
    return foreground * (1 + mask[..., None] * (gains ** rng.uniform(0.5, 1) - 1))


def _shadow(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns (H, W) factors on the background's brightness: a soft shadow beside the part, which a mask leaves out."""
    part_width = float(np.sqrt(mask.sum()))
    offset = part_width * np.array([rng.uniform(*_SHADOW_OFFSET_X), rng.uniform(*_SHADOW_OFFSET_Y)])
    moved = cv2.warpAffine(mask, np.column_stack([np.eye(2), offset]), mask.shape[::-1])
    blurred = cv2.GaussianBlur(moved, (0, 0), part_width * rng.uniform(0.05, 0.2))
    return 1 - rng.uniform(0, _MAX_SHADOW_DARKNESS) * blurred
