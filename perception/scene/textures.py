"""Textures for the ground, the backdrop and the clutter."""

import colorsys
from pathlib import Path

import cv2
import numpy as np

from perception.formats.images import list_images, read_images
from perception.geometry.camera import pixel_centres
from perception.scene.config import MaterialRanges

SIZE = 128
"""The side of every texture, in pixels."""

_PALETTE_SIZE = 40  # Colours.
_NOISE_GRID_SIZES = (4, 8, 16, 32, 64)  # One for each octave.
_MAX_SHADING = 0.5  # The largest fraction by which noise darkens a pattern.


def random_colour(ranges: MaterialRanges, rng: np.random.Generator) -> np.ndarray:
    """Samples (3,) RGB from 0 to 1. Low saturations are more likely, because real rooms are mostly grey."""
    low, high = ranges.saturation
    saturation = low + (high - low) * rng.random() ** 1.5
    hue = rng.random()
    brightness = rng.uniform(*ranges.brightness)
    return np.array(colorsys.hsv_to_rgb(hue, saturation, brightness))


def clouds(rng: np.random.Generator) -> np.ndarray:
    """Samples fractal value noise (SIZE, SIZE), from 0 to 1."""
    falloff = rng.uniform(0.3, 1.0)
    noise = np.zeros((SIZE, SIZE))
    for grid_size in _NOISE_GRID_SIZES:
        grid = rng.random((grid_size, grid_size))
        octave = cv2.resize(grid, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)
        noise += octave / grid_size**falloff
    return cv2.normalize(noise, None, 0, 1, cv2.NORM_MINMAX)


def _marble(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Noise, mapped through a gradient of a few colours."""
    stop_count = rng.integers(2, 7)
    stops = np.linspace(0, 1, stop_count)
    noise = clouds(rng)
    channels = [np.interp(noise, stops, channel[:stop_count]) for channel in palette.T]
    return np.stack(channels, axis=-1)


def _checkers(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A checkerboard, or stripes if it has only one row or column."""
    tile_counts = rng.choice([1, 2, 4, 8, 16], 2)
    colour_count = rng.integers(2, 4)
    tile_coordinates = pixel_centres((SIZE, SIZE)) * tile_counts // SIZE
    return palette[tile_coordinates.sum(axis=-1).astype(int) % colour_count]


def _voronoi(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    site_count = rng.integers(6, _PALETTE_SIZE)
    sites = rng.uniform(0, SIZE, (site_count, 2))
    squared_distances = np.square(pixel_centres((SIZE, SIZE))[:, :, None] - sites).sum(axis=-1)
    return palette[squared_distances.argmin(axis=-1)]


def _dead_leaves(palette: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Overlapping polygons of all sizes, which have the edge statistics of a cluttered photo."""
    image = np.tile((palette[0] * 255).astype(np.uint8), (SIZE, SIZE, 1))
    polygon_count = rng.integers(20, 300)
    radii = 2 / rng.uniform(0.05, 1, polygon_count)
    for radius in np.sort(radii)[::-1]:
        centre = rng.uniform(0, SIZE, 2)
        corner_count = rng.integers(2, 6)
        corners = centre + rng.normal(0, radius, (corner_count, 2))
        colour = palette[rng.integers(len(palette))] * 255
        cv2.fillConvexPoly(image, cv2.convexHull(corners.astype(np.int32)), colour.tolist(), cv2.LINE_AA)
    return image / 255


_PATTERNS = (_dead_leaves, _marble, _dead_leaves, _checkers, _dead_leaves, _voronoi)
"""Procedural textures cycle through these. Each maps a palette (N, 3) to an image (SIZE, SIZE, 3), from 0 to 1."""


def make_textures(ranges: MaterialRanges, rng: np.random.Generator) -> np.ndarray:
    """Returns (N, SIZE, SIZE, 3) uint8 RGB: images from the configured folder, or else procedural textures."""
    if ranges.texture_folder is not None:
        return _read_textures(ranges.texture_folder, ranges.texture_count, rng)
    textures = []
    for index in range(ranges.texture_count):
        palette = np.array([random_colour(ranges, rng) for _ in range(_PALETTE_SIZE)])
        shading_strength = rng.uniform(0, _MAX_SHADING)
        shading = 1 - shading_strength * clouds(rng)[..., None]
        draw_pattern = _PATTERNS[index % len(_PATTERNS)]
        textures.append(draw_pattern(palette, rng) * shading)
    return (np.array(textures) * 255).astype(np.uint8)


def _read_textures(folder: Path, max_count: int, rng: np.random.Generator) -> np.ndarray:
    paths = list_images(folder)
    chosen_paths = [paths[index] for index in rng.permutation(len(paths))[:max_count]]
    textures = [cv2.resize(rgb, (SIZE, SIZE), interpolation=cv2.INTER_AREA) for _, rgb in read_images(chosen_paths)]
    return np.stack(textures)
