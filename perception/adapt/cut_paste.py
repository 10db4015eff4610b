"""Cut-paste augmentation: patches of the photos as backgrounds, occluders and hard negatives."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from perception.adapt.context import PhaseContext
from perception.adapt.method import Method
from perception.adapt.pseudo_labels import PseudoLabel, silhouette_with_margin
from perception.data.config import PhotoConfig
from perception.data.hooks import Background, BatchHook, Occluder
from perception.data.photos import ENOUGH_PHOTOS, Photo
from perception.data.warps import Warper, random_patch, resize_patch
from perception.geometry.part import Part

_PHOTO_BACKGROUND_FACTOR = 0.5  # Scales `background_prob` for an image that already has a real background.
_UNLABELLED_PATCH_WEIGHT = 0.3  # Of the label "background", on a patch that may show the part.
_NEGATIVE_IN_PATCH_PROB = 0.35
_MIN_NEGATIVE_WEIGHT = 0.05  # Added to a hard negative's confidence, to give its weight in a draw.
_NEGATIVE_ZOOM = 1.4
_NEGATIVE_SHIFT = 0.15
# One uniform draw chooses an occluder's shape.
_BLOB_BELOW = 0.35
_ROD_BELOW = 0.55


class CutPaste(Method):
    """Pastes patches of the photos behind and in front of the part, and shows false detections as negatives."""

    aligns = False

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        self._config = config

    def batch_hook(self, phase: PhaseContext) -> BatchHook | None:
        if not phase.photos:
            return None
        patches = PatchSampler(phase, self._config.trusted_confidence)
        return _CutPasteHook(self._config, patches, phase.input_spec.span)


class HardNegative(NamedTuple):
    """Something in a photo that the teacher mistook for the part."""

    rgb: np.ndarray
    """(H, W, 3) the whole photo, with the part erased."""
    centre: np.ndarray
    """(2,) x and y, in pixels."""
    diameter: float
    """The apparent diameter of the false detection, in pixels."""
    confidence: float
    unlabelled_parts: frozenset[int]
    """As in `Background`."""


class _PatchSource(NamedTuple):
    rgb: np.ndarray
    is_part_erased: bool
    unlabelled_parts: frozenset[int]


class PatchSampler:
    """Draws background patches from the photos, with the labelled parts erased.

    A photo is a negative for the parts that have a trusted label in it. While a part has too few such photos, the
    others serve for it too, at a lower weight.
    """

    def __init__(self, phase: PhaseContext, trusted_confidence: float) -> None:
        self._sources = []
        self._negatives = []
        unlabelled_by_photo = [phase.unlabelled_parts(index, trusted_confidence) for index in range(len(phase.photos))]
        misses = Counter(part_index for unlabelled in unlabelled_by_photo for part_index in unlabelled)
        seldom_labelled = {index for index, count in misses.items() if len(phase.photos) - count < ENOUGH_PHOTOS}
        weak_sources = []
        for index, (photo, unlabelled) in enumerate(zip(phase.photos, unlabelled_by_photo, strict=True)):
            labels = phase.labels_in(index)
            trusted = [label for label in labels if label.part_index not in unlabelled]
            rgb = photo.rgb
            if trusted or not phase.has_one_instance:
                rgb = erase_parts(photo, labels, phase.parts)
            if trusted:
                self._sources.append(_PatchSource(rgb, True, unlabelled))
            for label in trusted:
                for row in label.hard_negatives:
                    self._negatives.append(HardNegative(rgb, row[:2], row[2], row[3], unlabelled))
            if unlabelled & seldom_labelled:
                weak_sources.append(_PatchSource(rgb, False, unlabelled - seldom_labelled))
        self._sources += weak_sources

        weights = np.array([negative.confidence + _MIN_NEGATIVE_WEIGHT for negative in self._negatives])
        self._negative_probs = weights / weights.sum()
        self.negative_supply = min(1.0, len(self._negatives) / ENOUGH_PHOTOS)
        """From 0 to 1. It scales their probability, since a few hard negatives must not be shown as often as many."""

    def draw_negative(self, rng: np.random.Generator) -> HardNegative:
        """Draws a hard negative. The more confident the false detection was, the likelier it is."""
        return self._negatives[rng.choice(len(self._negatives), p=self._negative_probs)]

    def draw_patch(self, size: int, rng: np.random.Generator) -> Background:
        if rng.random() < _NEGATIVE_IN_PATCH_PROB * self.negative_supply:
            negative = self.draw_negative(rng)
            return Background(_patch_around(negative, size, rng), 1.0, negative.unlabelled_parts)
        source = self._sources[rng.integers(len(self._sources))]
        patch = random_patch(source.rgb, size, rng)
        if source.is_part_erased:
            if rng.random() < 0.5:
                patch = cv2.flip(patch, 1)
            return Background(patch, 1.0, source.unlabelled_parts)
        # Upside down and recoloured, a real part in the patch does little to teach that real parts are background.
        patch = cv2.flip(patch, 0)
        if rng.random() < 0.5:
            patch = np.ascontiguousarray(patch[..., rng.permutation(3)])
        return Background(patch, _UNLABELLED_PATCH_WEIGHT, source.unlabelled_parts)


class _CutPasteHook(BatchHook):
    def __init__(self, config: PhotoConfig, patches: PatchSampler, crop_span: float) -> None:
        self._config = config
        self._patches = patches
        self._crop_span = crop_span

    def negative_image(self, warper: Warper, rng: np.random.Generator) -> Background | None:
        """Frames a hard negative as a crop frames the part.

        Without these, nearly every crop has the part at its centre, and the network sees it in whatever is there.
        """
        probability = self._config.hard_negative_prob * self._patches.negative_supply
        if probability == 0 or rng.random() >= probability:
            return None
        negative = self._patches.draw_negative(rng)
        scale = self._crop_span * warper.size / negative.diameter
        image_from_photo = warper.random_warp(negative.centre, _NEGATIVE_ZOOM, _NEGATIVE_SHIFT, rng, scale)
        return Background(warper.cut(negative.rgb, image_from_photo), 1.0, negative.unlabelled_parts)

    def background(self, size: int, is_rendered: bool, rng: np.random.Generator) -> Background | None:
        probability = self._config.background_prob
        if not is_rendered:
            probability *= _PHOTO_BACKGROUND_FACTOR
        if rng.random() >= probability:
            return None
        return self._patches.draw_patch(size, rng)

    def occluder(self, visible: np.ndarray, range_width: float, rng: np.random.Generator) -> Occluder | None:
        if rng.random() >= range_width * self._config.occluder_prob:
            return None
        alpha = occluder_mask(visible, rng)
        patch = self._patches.draw_patch(len(visible), rng)
        return Occluder(patch.rgb, alpha, patch.unlabelled_parts)


def erase_parts(photo: Photo, labels: Sequence[PseudoLabel], parts: Sequence[Part]) -> np.ndarray:
    """Returns the photo (H, W, 3) with another piece of itself over each labelled part."""
    erased = np.zeros(photo.rgb.shape[:2], bool)
    for label in labels:
        erased |= silhouette_with_margin(photo, label, parts)
    half_size = (photo.camera.height // 2, photo.camera.width // 2)
    filler = np.roll(photo.rgb * ~erased[..., None], half_size, axis=(0, 1))
    return np.where(erased[..., None], filler, photo.rgb)


def _patch_around(negative: HardNegative, size: int, rng: np.random.Generator) -> np.ndarray:
    """Returns (size, size, 3) with the hard negative somewhere in it. It spans 1 to 3 of its diameters."""
    height, width = negative.rgb.shape[:2]
    drawn_side = negative.diameter * 3 ** rng.random()
    side = int(min(height, width, max(size / 4, drawn_side)))
    corner = negative.centre - rng.uniform(0.15, 0.85, 2) * side
    left, top = corner.clip(0, (width - side, height - side)).astype(int)
    return resize_patch(negative.rgb[top : top + side, left : left + side], size)


def occluder_mask(visible: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the alpha (S, S) float32 of a random convex shape over the part, whose visible pixels are (S, S).

    Many hide most of it. A network that has seldom seen that takes what is left for a whole part, further away.
    """
    size = len(visible)
    pixels = np.argwhere(visible > 0.5)[:, ::-1]
    if len(pixels) < 2:
        pixels = rng.integers(size, size=(2, 2))
    extent = max(np.ptp(pixels, axis=0).max(), size / 8)
    anchor = pixels[rng.integers(len(pixels))]
    shape_draw = rng.random()
    angle = rng.uniform(0, 2 * np.pi)
    direction = np.array([np.cos(angle), np.sin(angle)])
    if shape_draw < _BLOB_BELOW:
        points = _blob_points(anchor, extent, rng)
    elif shape_draw < _ROD_BELOW:
        points = _rod_points(anchor, direction, extent, rng)
    else:
        points = _disc_points(pixels.mean(axis=0), direction, extent, rng)
    alpha = np.zeros((size, size), np.uint8)
    cv2.fillConvexPoly(alpha, cv2.convexHull(points.astype(np.int32)), 255, cv2.LINE_AA)
    return alpha / np.float32(255)


def _blob_points(centre: np.ndarray, extent: float, rng: np.random.Generator) -> np.ndarray:
    """Returns (N, 2) pixels whose hull is small beside a part that is `extent` pixels across."""
    count = rng.integers(4, 10)
    offsets = rng.normal(size=(count, 2))
    return centre + offsets * rng.uniform(0.05, 0.25) * extent


def _rod_points(centre: np.ndarray, direction: np.ndarray, extent: float, rng: np.random.Generator) -> np.ndarray:
    """Returns (6, 2) pixels whose hull is a rod that crosses the whole part."""
    ends = centre + np.array([[-2], [2]]) * direction * extent
    offsets = rng.normal(size=(6, 2))
    return ends.repeat(3, axis=0) + offsets * rng.uniform(0.05, 0.3) * extent


def _disc_points(part_centre: np.ndarray, direction: np.ndarray, extent: float, rng: np.random.Generator) -> np.ndarray:
    """Returns (24, 2) pixels on a large circle whose edge passes near the part's centre."""
    radius = rng.uniform(0.5, 2) * extent
    angles = rng.uniform(0, 2 * np.pi, 24)
    centre = part_centre + direction * (radius + rng.uniform(-0.25, 0.1) * extent)
    return centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
