"""Patches of the photos, as backgrounds and occluders for the labelled images."""

from collections.abc import Sequence

import cv2
import numpy as np

from perception.data.photos import ENOUGH_PHOTOS, Photo, PseudoLabel
from perception.geometry.part import Part
from perception.geometry.raster import draw_depth

_UNSURE_WEIGHT = 0.3  # Of "not the part", on a patch that may show it.
_DECOY_SHARE = 0.35
_FAINT_DECOY = 0.05  # Added to a decoy's confidence, which is its weight in a draw.


def random_patch(rgb: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """(size, size, 3) of a random place, at any zoom that the encoder meets. A photo that small is taken whole."""
    height, width = rgb.shape[:2]
    least = size if min(height, width) <= size else size // 2
    side = min(height, width, max(least, int(max(height, width) * 0.1 * 6 ** rng.random())))
    top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
    return _resized(rgb[top : top + side, left : left + side], size)


def _patch_with(rgb: np.ndarray, decoy: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """(size, size, 3) with the decoy (x, y, diameter, ...) somewhere in it."""
    height, width = rgb.shape[:2]
    side = int(min(height, width, max(size / 4, decoy[2] * 3 ** rng.random())))
    left, top = (decoy[:2] - rng.uniform(0.15, 0.85, 2) * side).clip(0, (width - side, height - side)).astype(int)
    return _resized(rgb[top : top + side, left : left + side], size)


def _resized(patch: np.ndarray, size: int) -> np.ndarray:
    if len(patch) > 1.5 * size:  # Halving is the one reduction that INTER_AREA does fast.
        return cv2.resize(cv2.resize(patch, (2 * size, 2 * size)), (size, size), interpolation=cv2.INTER_AREA)
    return cv2.resize(patch, (size, size))


def without_part(photo: Photo, sighting: PseudoLabel, part: Part) -> np.ndarray:
    """The photo with another piece of itself over the part, so that it is safe to call background."""
    outline = draw_depth(part.coarse, sighting.camera_from_part, photo.camera) > 0
    margin = 3 + int(0.25 * np.sqrt(outline.sum()))
    covered = cv2.dilate(outline.astype(np.uint8), np.ones((margin, margin), np.uint8)) > 0
    half = (photo.camera.height // 2, photo.camera.width // 2)
    filler = np.roll(photo.rgb * ~covered[..., None], half, axis=(0, 1))
    return np.where(covered[..., None], filler, photo.rgb)


def occluder(visible: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(S, S) float32 cover of a random shape over the part, whose visible pixels are (S, S) float32.

    Many hide most of it. A network that has seldom seen that takes what is left for a whole part, further away.
    """
    size = len(visible)
    pixels = np.argwhere(visible > 0.5)[:, ::-1]
    if len(pixels) < 2:
        pixels = rng.integers(size, size=(2, 2))
    reach, cover = max(np.ptp(pixels, axis=0).max(), size / 8), np.zeros((size, size), np.uint8)
    place, kind, turn = pixels[rng.integers(len(pixels))], rng.random(), rng.uniform(0, 2 * np.pi)
    along = np.array([np.cos(turn), np.sin(turn)])
    if kind < 0.35:  # Something small.
        corners = place + rng.normal(size=(rng.integers(4, 10), 2)) * rng.uniform(0.05, 0.25) * reach
    elif kind < 0.55:  # A rod.
        ends = place + np.array([[-2], [2]]) * along * reach
        corners = ends.repeat(3, axis=0) + rng.normal(size=(6, 2)) * rng.uniform(0.05, 0.3) * reach
    else:  # The rounded side of something large.
        radius, angles = rng.uniform(0.5, 2) * reach, rng.uniform(0, 2 * np.pi, 24)
        middle = pixels.mean(axis=0) + along * (radius + rng.uniform(-0.25, 0.1) * reach)
        corners = middle + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    cv2.fillConvexPoly(cover, cv2.convexHull(corners.astype(np.int32)), 255, cv2.LINE_AA)
    return cover / np.float32(255)


class Patches:
    def __init__(self, photos: Sequence[Photo], trusted: Sequence[PseudoLabel], part: Part) -> None:
        cleared = {sighting.photo: without_part(photos[sighting.photo], sighting, part) for sighting in trusted}
        self._sources = [(rgb, True) for rgb in cleared.values()]
        self._decoys = [(cleared[sighting.photo], decoy) for sighting in trusted for decoy in sighting.decoys]
        weights = np.array([decoy[3] + _FAINT_DECOY for _, decoy in self._decoys])
        self._chances = weights / weights.sum()
        self.decoy_supply = min(1.0, len(self._decoys) / ENOUGH_PHOTOS)
        """0 to 1: a few decoys must not be shown as often as many."""
        if len(cleared) < ENOUGH_PHOTOS:
            self._sources += [(photo.rgb, False) for index, photo in enumerate(photos) if index not in cleared]

    def decoy(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A photo without the part, and one of its sighting's decoys."""
        return self._decoys[rng.choice(len(self._decoys), p=self._chances)]

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A patch, and how sure it is that the part is not in it."""
        if rng.random() < _DECOY_SHARE * self.decoy_supply:
            return _patch_with(*self.decoy(rng), size, rng), 1.0
        rgb, cleared = self._sources[rng.integers(len(self._sources))]
        patch = random_patch(rgb, size, rng)
        if cleared:
            return cv2.flip(patch, 1) if rng.random() < 0.5 else patch, 1.0
        # Upside down and recoloured, a real part in the patch does little to teach that real parts are background.
        patch = cv2.flip(patch, 0)
        return np.ascontiguousarray(patch[..., rng.permutation(3)]) if rng.random() < 0.5 else patch, _UNSURE_WEIGHT
