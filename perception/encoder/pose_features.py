"""A pose encoder's feature vector for batches of whole images, which come without a camera."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.depth import depth_planes, relief
from perception.encoder.pose import PoseEncoder, masked_average

_LOCATION_FEATURES = 4
_ASSUMED_FOV_DEG = 60  # Along the longer side. It only sets the contrast of the depth channels.


class PoseFeatures(nn.Module):
    """The decoder's features averaged over the part's mask, followed by four that say where the part is.

    Those are the mask's centroid (x and y, from -1 to 1 along the longer side), the root of its area as a fraction of
    that side, and its largest probability.
    """

    def __init__(self, encoder: PoseEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.inputs = encoder.input_spec.inputs
        self.feature_dim = encoder.config.width + _LOCATION_FEATURES
        self.image_size = (encoder.input_spec.size, encoder.input_spec.size)

    def forward(self, images: Tensor | None = None, depth: Tensor | None = None) -> Tensor:
        """Maps images (N, H, W, 3) uint8 RGB, depth (N, H, W) in metres, or both, to features (N, D)."""
        side = self.encoder.input_spec.size
        modalities = []
        if images is not None:
            modalities.append(_letterbox(images.permute(0, 3, 1, 2).float() / 255, side))
        if depth is not None:
            planes = _letterbox(depth_planes(depth).permute(0, 3, 1, 2), side)
            focal = side / 2 / math.tan(math.radians(_ASSUMED_FOV_DEG / 2))
            modalities.append(relief(planes, torch.full_like(planes[:, 0, 0, 0], focal)))

        feature_map = self.encoder(torch.cat(modalities, dim=1)).decoder
        mask = self.encoder.votes(feature_map).mask_logit.sigmoid()
        centroid = masked_average(_pixel_grid(mask), mask)
        extent = mask.mean(dim=(1, 2)).sqrt()
        peak = mask.amax(dim=(1, 2))
        return torch.cat([masked_average(feature_map, mask), centroid, extent[:, None], peak[:, None]], dim=1)


def _letterbox(images: Tensor, side: int) -> Tensor:
    """Fits images (N, C, H, W) into the middle of black squares (N, C, side, side), and keeps their aspect ratio.

    It stretches and then shrinks back, so that no shape depends on H and W and one traced graph serves every size.
    """
    stretched = functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
    width = torch.ones_like(images[0, 0, 0]).sum()
    height = torch.ones_like(images[0, 0, :, 0]).sum()
    scales = torch.maximum(width, height) / torch.stack([width, height])
    return functional.grid_sample(stretched, _pixel_grid(stretched[:, 0]) * scales, align_corners=False)


def _pixel_grid(planes: Tensor) -> Tensor:
    """Returns x and y (N, h, w, 2) of the pixel centres of planes (N, h, w), from -1 to 1 between the outer edges."""
    ones = torch.ones_like(planes)
    x = (2 * ones.cumsum(dim=2) - 1) / ones.sum(dim=2, keepdim=True) - 1
    y = (2 * ones.cumsum(dim=1) - 1) / ones.sum(dim=1, keepdim=True) - 1
    return torch.stack([x, y], dim=-1)
