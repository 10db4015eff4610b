"""Depth as the network sees it, and the faults of a depth camera."""

from dataclasses import dataclass
from math import inf

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perception.formats.configs import check_bounds
from perception.geometry.camera import pixel_centres

# The side of a window, and the height above its mean that nearly fills a channel; both in pixels.
_RELIEF_SCALES = ((7, 4.0), (33, 20.0))
_EDGE_SLOPE = 4.0  # Of a jump between neighbouring pixels, or of a surface seen at 76 degrees.


@dataclass
class DepthNoiseConfig:
    """Each image draws each amount between 0 and the value here."""

    noise_mm: float = 4.0
    """Deviation along the line of sight at 1 m. It grows with the square of the range."""
    grain: float = 4.0
    """Pixels over which that noise is alike."""
    jitter: float = 1.0
    """Deviation across the line of sight, in pixels."""
    bias: float = 0.01
    """A smooth error, as a share of the range."""
    hole_share: float = 0.1
    """Share of the image in blotches with no reading."""
    edge_dropout: float = 3.0
    """Pixels along jumps and steep slopes that have no reading."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "noise_mm", "grain", "jitter", "edge_dropout")
        check_bounds(self, 0, 0.5, "bias", "hole_share")


def _blotches(shape: tuple[int, ...], grain: float, rng: np.random.Generator) -> np.ndarray:
    """(H, W) float32 noise with a deviation near 1."""
    coarse = rng.standard_normal([max(2, round(side / max(grain, 1))) for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def sense_depth(depth: np.ndarray, focal: float, config: DepthNoiseConfig, rng: np.random.Generator) -> np.ndarray:
    """What a depth camera might report of the true `depth` (H, W), whose focal length is `focal` pixels."""
    noise, grain, jitter, bias, holes, dropout = (rng.uniform(0, most) for most in vars(config).values())
    shape = depth.shape
    wobble = np.dstack([_blotches(shape, grain + 1, rng) for _ in "xy"]) * jitter
    places = (pixel_centres(shape) + wobble).astype(np.float32)
    depth = cv2.remap(depth.astype(np.float32), places, None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)
    jumps = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    edges = jumps * focal > _EDGE_SLOPE * (1 + jitter) * depth
    from_edge = cv2.distanceTransform((~edges).astype(np.uint8), cv2.DIST_L2, 3)
    lost = from_edge + 0.5 < dropout / 2 * (1 + 0.5 * _blotches(shape, 6, rng))
    blotches = _blotches(shape, rng.uniform(2, 16), rng)
    lost |= blotches > np.quantile(blotches, 1 - holes)
    error = depth * noise / 1000 * _blotches(shape, grain, rng) + bias * _blotches(shape, max(shape), rng)
    return np.where(lost, 0, depth * (1 + error)).clip(0).astype(np.float32)


def depth_planes(depth: Tensor) -> Tensor:
    """(..., 2): the log of the depth where there is one, and 1 there. Unlike depth, these can be blended."""
    valid = (depth > 0).float()
    return torch.stack([valid * depth.clamp(min=1e-3).log(), valid], dim=-1)


def _window_sums(planes: Tensor, side: int) -> Tensor:
    rows = functional.avg_pool2d(planes, (1, side), 1, (0, side // 2))
    return functional.avg_pool2d(rows, (side, 1), 1, (side // 2, 0))


def _log_depth(planes: Tensor) -> Tensor:
    return planes[:, :1] / planes[:, 1:].clamp(min=1e-6)


def relief(planes: Tensor, focal: Tensor) -> Tensor:
    """(B, 3, H, W) in 0 to 1, from `depth_planes` (B, 2, H, W) and focal lengths (B,) in pixels.

    Two channels say how far a pixel stands out from those around it, measured in pixels, so that a view looks the same
    from any distance. The third says where there is a reading.
    """
    own, valid = _log_depth(planes), planes[:, 1:]
    heights = [
        (_log_depth(_window_sums(planes, side)) - own) * focal[:, None, None, None] / full
        for side, full in _RELIEF_SCALES
    ]
    return torch.cat([0.5 + 0.5 * valid * torch.cat(heights, dim=1).tanh(), valid], dim=1)
