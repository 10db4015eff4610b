"""Textures for the ground, the backdrop and the clutter."""

import colorsys
from collections.abc import Callable

import cv2
import numpy as np

from perception.formats.images import list_images, read_images
from perception.geometry.camera import pixel_centres
from perception.scene.config import MaterialRanges

SIZE = 128


def random_colour(ranges: MaterialRanges, rng: np.random.Generator) -> np.ndarray:
    """(3,) RGB in 0 to 1. Saturation leans low, because real rooms are mostly grey."""
    low, high = ranges.saturation
    saturation = low + (high - low) * rng.random() ** 1.5
    return np.array(colorsys.hsv_to_rgb(rng.random(), saturation, rng.uniform(*ranges.brightness)))


def clouds(rng: np.random.Generator) -> np.ndarray:
    """(SIZE, SIZE) smooth noise in 0 to 1."""
    roughness = rng.uniform(0.3, 1.0)
    octaves = (
        cv2.resize(rng.random((cells, cells)), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC) / cells**roughness
        for cells in (4, 8, 16, 32, 64)
    )
    return cv2.normalize(sum(octaves), None, 0, 1, cv2.NORM_MINMAX)


def _marble(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    stops = np.linspace(0, 1, rng.integers(2, 7))
    level = clouds(rng)
    return np.stack([np.interp(level, stops, channel[: len(stops)]) for channel in palette.T], axis=-1)


def _tiles(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Checkers, or stripes where one count is 1."""
    cells = pixel_centres((SIZE, SIZE)) * rng.choice([1, 2, 4, 8, 16], 2) // SIZE
    return palette[cells.sum(axis=-1).astype(int) % rng.integers(2, 4)]


def _mosaic(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    seeds = rng.uniform(0, SIZE, (rng.integers(6, 40), 2))
    return palette[np.square(pixel_centres((SIZE, SIZE))[:, :, None] - seeds).sum(axis=-1).argmin(axis=-1)]


def _litter(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Overlapping shapes of all sizes, which have the edge statistics of a cluttered photo."""
    image = np.tile((palette[0] * 255).astype(np.uint8), (SIZE, SIZE, 1))
    for radius in np.sort(2 / rng.uniform(0.05, 1, rng.integers(20, 300)))[::-1]:
        corners = rng.uniform(0, SIZE, 2) + rng.normal(0, radius, (rng.integers(2, 6), 2))
        colour = (palette[rng.integers(len(palette))] * 255).tolist()
        cv2.fillConvexPoly(image, cv2.convexHull(corners.astype(np.int32)), colour, cv2.LINE_AA)
    return image / 255


_PATTERNS: tuple[Callable[[np.ndarray, np.random.Generator], np.ndarray], ...] = (
    _litter,
    _marble,
    _litter,
    _tiles,
    _litter,
    _mosaic,
)


def make_textures(ranges: MaterialRanges, rng: np.random.Generator) -> np.ndarray:
    """(N, SIZE, SIZE, 3) uint8, from the configured folder or else procedural."""
    if ranges.texture_folder is not None:
        paths = list_images(ranges.texture_folder)
        chosen = [paths[index] for index in rng.permutation(len(paths))[: ranges.texture_count]]
        return np.stack([cv2.resize(rgb, (SIZE, SIZE), interpolation=cv2.INTER_AREA) for _, rgb in read_images(chosen)])
    textures = []
    for index in range(ranges.texture_count):
        palette = np.array([random_colour(ranges, rng) for _ in range(40)])
        shading = 1 - rng.uniform(0, 0.5) * clouds(rng)[..., None]
        textures.append(_PATTERNS[index % len(_PATTERNS)](palette, rng) * shading)
    return (np.array(textures) * 255).astype(np.uint8)
