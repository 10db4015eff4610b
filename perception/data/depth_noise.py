"""A noise model of a depth camera, applied to rendered depth."""

from dataclasses import dataclass
from math import inf

import cv2
import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.camera import pixel_centres

_EDGE_SLOPE = 4.0  # Of a jump between neighbouring pixels, or of a surface seen at 76 degrees.
_DROPOUT_GRAIN = 6  # Pixels over which the width of the dropout along an edge varies.
_HOLE_GRAIN_RANGE = (2, 16)  # Pixels.


@dataclass(frozen=True)
class DepthNoiseConfig:
    """The faults of a depth camera. Each image draws each amount between 0 and the value here."""

    noise_mm: float = 4.0
    """Standard deviation along the line of sight at 1 m. It grows with the square of the range."""
    grain: float = 4.0
    """The correlation length of that noise, in pixels."""
    jitter: float = 1.0
    """Standard deviation across the line of sight, in pixels."""
    bias: float = 0.01
    """A smooth error, as a fraction of the range."""
    hole_share: float = 0.1
    """The fraction of the image that lies in holes with no reading."""
    edge_dropout: float = 3.0
    """The width, in pixels, of the band with no reading along jumps and steep slopes."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "noise_mm", "grain", "jitter", "edge_dropout")
        check_bounds(self, 0, 0.5, "bias", "hole_share")


def sense_depth(depth: np.ndarray, focal: float, config: DepthNoiseConfig, rng: np.random.Generator) -> np.ndarray:
    """Returns what a depth camera might report: (H, W) float32 metres, with 0 where there is no reading.

    Args:
        depth: (H, W) true depth in metres.
        focal: The camera's focal length in pixels.
    """
    noise_mm = rng.uniform(0, config.noise_mm)
    grain = rng.uniform(0, config.grain)
    jitter = rng.uniform(0, config.jitter)
    bias = rng.uniform(0, config.bias)
    hole_fraction = rng.uniform(0, config.hole_share)
    dropout_width = rng.uniform(0, config.edge_dropout)

    depth = _jitter_laterally(depth, jitter, grain, rng)
    missing = _edge_dropout(depth, focal, jitter, dropout_width, rng)
    missing |= _holes(depth.shape, hole_fraction, rng)
    relative_noise = depth * noise_mm / 1000 * _smooth_noise(depth.shape, grain, rng)
    relative_bias = bias * _smooth_noise(depth.shape, max(depth.shape), rng)
    relative_error = relative_noise + relative_bias
    return np.where(missing, 0, depth * (1 + relative_error)).clip(0).astype(np.float32)


def _smooth_noise(shape: tuple[int, ...], grain: float, rng: np.random.Generator) -> np.ndarray:
    """Returns (H, W) float32 noise with a standard deviation near 1, correlated over `grain` pixels."""
    coarse_shape = [max(2, round(side / max(grain, 1))) for side in shape]
    coarse = rng.standard_normal(coarse_shape, np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _jitter_laterally(depth: np.ndarray, jitter: float, grain: float, rng: np.random.Generator) -> np.ndarray:
    offset_x = _smooth_noise(depth.shape, grain + 1, rng)
    offset_y = _smooth_noise(depth.shape, grain + 1, rng)
    offsets = np.dstack([offset_x, offset_y]) * jitter
    source_pixels = (pixel_centres(depth.shape) + offsets).astype(np.float32)
    return cv2.remap(depth.astype(np.float32), source_pixels, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)


def _edge_dropout(depth: np.ndarray, focal: float, jitter: float, width: float, rng: np.random.Generator) -> np.ndarray:
    """Returns (H, W) bool: a ragged band, about `width` pixels wide, along the depth edges."""
    jumps = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    is_edge = jumps * focal > _EDGE_SLOPE * (1 + jitter) * depth
    distance_to_edge = cv2.distanceTransform((~is_edge).astype(np.uint8), cv2.DIST_L2, 3)
    half_width = width / 2 * (1 + 0.5 * _smooth_noise(depth.shape, _DROPOUT_GRAIN, rng))
    return distance_to_edge + 0.5 < half_width


def _holes(shape: tuple[int, ...], fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Returns (H, W) bool: blotches that cover `fraction` of the image."""
    grain = rng.uniform(*_HOLE_GRAIN_RANGE)
    noise = _smooth_noise(shape, grain, rng)
    return noise > np.quantile(noise, 1 - fraction)
