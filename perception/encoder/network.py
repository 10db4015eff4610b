"""One network, used both to find the part in a reduced frame and to look at it closely."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.weights import create_timm_model
from perception.errors import require
from perception.formats.configs import check_bounds, plain
from perception.geometry.part import Part
from perception.runtime.maps import STRIDE, Optics

_REDUCTIONS = (4, 8, 16)
MEAN, DEVIATION = 0.449, 0.226  # ImageNet's, averaged over the channels.
_TARGET_WIDTH = 0.7  # Of a soft target, in point spacings.
REFERENCE_SIZE = 64.0
"""The apparent diameter, in pixels, at which the size output is zero."""


@dataclass
class NetworkConfig:
    backbone: str = "resnet18.a1_in1k"
    """A timm model with feature maps at strides 4, 8 and 16."""
    pretrained: bool = True
    """Start from its ImageNet weights, which are downloaded once."""
    width: int = 64
    """Channels of the decoder, and the length of the feature vector."""
    points: int = 512
    """Surface points among which each cell is classified."""

    def __post_init__(self) -> None:
        check_bounds(self, 8, inf, "width", "points")


class Activations(NamedTuple):
    deep: Tensor
    """(B, D, H/16, W/16) the backbone's last features, which adaptation aligns."""
    cells: Tensor
    """(B, H/4, W/4, width) the decoder's features."""


class Votes(NamedTuple):
    mask_logit: Tensor
    """(...)"""
    offset: Tensor
    """(..., 2) from the cell to the part's centre, in apparent diameters."""
    log_size: Tensor
    """(...) of the apparent diameter over REFERENCE_SIZE."""


def _block(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )


class Encoder(nn.Module):
    points: Tensor
    """(K, 3) surface points, in diameters from the part's centre."""
    spacing: Tensor
    """() mean distance between neighbouring points, in diameters."""
    anchors: Tensor
    """(K, 3) what is averaged to decode a point: `points`, moved so that soft targets decode to their own point."""

    def __init__(self, config: NetworkConfig, part: Part, optics: Optics, rng: np.random.Generator) -> None:
        super().__init__()
        self.config, self.part, self.optics = config, part, optics
        layout: Any = create_timm_model(config.backbone, False, features_only=True).feature_info
        reductions = layout.reduction()
        require(
            set(_REDUCTIONS) <= set(reductions),
            f"network.backbone {config.backbone} has strides {reductions}. Use one with 4, 8 and 16, such as a ResNet.",
        )
        stages = [reductions.index(reduction) for reduction in _REDUCTIONS]
        self.backbone = create_timm_model(config.backbone, config.pretrained, features_only=True, out_indices=stages)
        fine, middle, self.deep_channels = (layout.channels()[stage] for stage in stages)
        width = config.width
        self.from_deep, self.from_middle = _block(self.deep_channels, 2 * width, 1), _block(middle, 2 * width, 1)
        self.mix_middle, self.from_fine = _block(2 * width, width, 3), _block(fine, width, 1)
        self.mix_fine = _block(width, width, 3)
        self.vote_head, self.surface_head = nn.Linear(width, 4), nn.Linear(width, config.points)
        with torch.no_grad():
            self.vote_head.weight.mul_(0.1)
            self.vote_head.bias.copy_(torch.tensor([-2.0, 0, 0, 0]))
        points = torch.from_numpy((part.surface_points(config.points, rng) - part.centre) / part.diameter).float()
        self.register_buffer("points", points)
        self.register_buffer("spacing", torch.cdist(points, points).kthvalue(2).values.mean())
        self.register_buffer("anchors", self._fit_anchors(part.random_points(20 * config.points, rng)))

    def soft_classes(self, surface: Tensor) -> Tensor:
        """Soft targets (N, K) for surface points (N, 3), in diameters from the centre."""
        closeness = -0.5 * (torch.cdist(surface, self.points) / (_TARGET_WIDTH * self.spacing)).square()
        # The floor keeps far points out of the denormal range, where CPUs are many times slower.
        return (closeness - closeness.amax(dim=-1, keepdim=True)).clamp(min=-20).softmax(dim=-1)

    def _fit_anchors(self, samples: np.ndarray) -> Tensor:
        """A mean of surface points lies inside the part. Uncorrected, that puts every pose 1 to 2% too near."""
        surface = torch.from_numpy((samples - self.part.centre) / self.part.diameter).float()
        soft = self.soft_classes(surface)
        normal = soft.T @ soft + 0.2 * torch.eye(len(self.points))
        return self.points + torch.linalg.solve(normal, soft.T @ (surface - soft @ self.points))

    def forward(self, images: Tensor) -> Activations:
        """`images` is (B, 3, H, W) RGB in 0 to 1, with sides that are multiples of 16."""
        fine, middle, deep = self.backbone((images - MEAN) / DEVIATION)
        mixed = self.mix_middle(
            self.from_middle(middle) + functional.interpolate(self.from_deep(deep), middle.shape[2:])
        )
        mixed = self.mix_fine(self.from_fine(fine) + functional.interpolate(mixed, fine.shape[2:]))
        return Activations(deep, mixed.permute(0, 2, 3, 1))

    def votes(self, cells: Tensor) -> Votes:
        raw = self.vote_head(cells)
        return Votes(raw[..., 0], raw[..., 1:3], raw[..., 3])

    def surface(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's surface point (..., 3), in diameters from the centre, and its certainty (...).

        Averaging around the likeliest point, and only there, resolves finer than the points' spacing without
        blending rival explanations.
        """
        chances = self.surface_head(cells).softmax(dim=-1)
        lengths = self.points.square().sum(dim=-1)
        gaps = lengths[:, None] + lengths - 2 * self.points @ self.points.T
        near = chances * (gaps < (2.6 * self.spacing) ** 2).float()[chances.argmax(dim=-1)]
        certainty = near.sum(dim=-1)
        return near @ self.anchors / certainty[..., None], certainty

    def maps(self, images: Tensor) -> tuple[Tensor, ...]:
        """The fields of `runtime.maps.Maps`, batched."""
        cells = self(images).cells
        votes = self.votes(cells)
        mask, size = votes.mask_logit.sigmoid(), votes.log_size.clamp(-3, 3).exp() * REFERENCE_SIZE
        rows, columns = (torch.arange(count, device=cells.device) for count in cells.shape[1:3])
        places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) * STRIDE + (STRIDE - 1) / 2
        surface, certainty = self.surface(cells)
        surface = surface * self.part.diameter + surface.new_tensor(self.part.centre.tolist())
        features = (cells * mask[..., None]).sum(dim=(1, 2)) / (mask.sum(dim=(1, 2))[:, None] + 1e-3)
        return mask, places + votes.offset * size[..., None], size, surface, certainty, features

    def blueprint(self) -> dict[str, Any]:
        """All that `rebuild` needs beside the weights, as plain values and tensors."""
        part = {
            name: torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
            for name, value in self.part.arrays().items()
        }
        return {"network": plain(self.config), "optics": plain(self.optics), "part": part}

    @classmethod
    def rebuild(cls, checkpoint: dict[str, Any]) -> Self:
        """The encoder in a checkpoint, ready for inference."""
        blueprint = checkpoint["encoder"]
        arrays: dict[str, Any] = {
            name: value.numpy() if isinstance(value, Tensor) else value for name, value in blueprint["part"].items()
        }
        config = replace(NetworkConfig(**blueprint["network"]), pretrained=False)
        encoder = cls(config, Part(**arrays), Optics(**blueprint["optics"]), np.random.default_rng(0))
        weights = checkpoint["state_dict"].items()
        encoder.load_state_dict({key.removeprefix("encoder."): v for key, v in weights if key.startswith("encoder.")})
        return encoder.eval()
