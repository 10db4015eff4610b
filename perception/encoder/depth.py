"""Turns depth images into the network's input."""

import torch
from torch import Tensor
from torch.nn import functional

# The side of a window, and the height above its mean that nearly fills a channel; both in pixels.
_RELIEF_SCALES = ((7, 4.0), (33, 20.0))
_MIN_DEPTH = 1e-3  # Metres.


def depth_planes(depth: Tensor) -> Tensor:
    """Encodes depth (...), in metres, as two planes (..., 2): its log, and 1. Both are 0 where there is no reading.

    Unlike depth itself, these can be interpolated and averaged across holes.
    """
    valid = (depth > 0).float()
    return torch.stack([valid * depth.clamp(min=_MIN_DEPTH).log(), valid], dim=-1)


def relief(planes: Tensor, focal: Tensor) -> Tensor:
    """Returns the network's depth input (B, 3, H, W), in 0 to 1.

    Two channels say how far a pixel stands out from those around it, in a small and in a large window. That height is
    measured in pixels, so that a view looks the same from any distance. The third says where there is a reading.

    Args:
        planes: (B, 2, H, W) from `depth_planes`.
        focal: (B,) focal lengths in pixels.
    """
    log_depth = _decode_log_depth(planes)
    valid = planes[:, 1:]
    heights = []
    for window_side, full_height in _RELIEF_SCALES:
        mean_log_depth = _decode_log_depth(_box_filter(planes, window_side))
        heights.append((mean_log_depth - log_depth) * focal[:, None, None, None] / full_height)
    height_channels = 0.5 + 0.5 * valid * torch.cat(heights, dim=1).tanh()
    return torch.cat([height_channels, valid], dim=1)


def _box_filter(planes: Tensor, side: int) -> Tensor:
    row_means = functional.avg_pool2d(planes, (1, side), stride=1, padding=(0, side // 2))
    return functional.avg_pool2d(row_means, (side, 1), stride=1, padding=(side // 2, 0))


def _decode_log_depth(planes: Tensor) -> Tensor:
    """Returns the mean log depth (B, 1, H, W) of the valid readings that were blended into `planes`."""
    return planes[:, :1] / planes[:, 1:].clamp(min=1e-6)
