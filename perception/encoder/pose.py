"""One network, used both to find the part in a reduced frame and to look at it closely."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.weights import create_timm_model
from perception.errors import require
from perception.formats.configs import check_bounds, to_stored
from perception.geometry.part import Part
from perception.runtime.pose.maps import STRIDE, InputSpec, output_names

_REDUCTIONS = (4, 8, 16)
MEAN, DEVIATION = 0.449, 0.226  # ImageNet's, averaged over the channels.
_TARGET_WIDTH = 0.7  # Of a soft target, in point spacings.
REFERENCE_SIZE = 64.0
"""The apparent diameter, in pixels, at which the size output is zero."""
_PART_GAP = 3.0  # Diameters.


@dataclass
class NetworkConfig:
    backbone: str = "resnet18.a1_in1k"
    """A timm model with feature maps at strides 4, 8 and 16."""
    pretrained: bool = True
    """Start from its ImageNet weights, which are downloaded once."""
    width: int = 64
    """Channels of the decoder, and the length of the feature vector."""
    points: int = 512
    """Surface points of each part, among which a cell is classified."""

    def __post_init__(self) -> None:
        check_bounds(self, 8, inf, "width", "points")


class Activations(NamedTuple):
    deep: Tensor
    """(B, D, H/16, W/16) the backbone's last features, which adaptation aligns."""
    decoder: Tensor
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


def to_atlas(points: np.ndarray, parts: Sequence[Part], index: int) -> np.ndarray:
    """Points (N, 3) of one part, in its diameters from its centre, with the parts laid side by side along x.

    So one classification among all their surface points says both which part a cell shows, and where on it.
    """
    return (points - parts[index].centre) / parts[index].diameter + (index * _PART_GAP, 0, 0)


def _soft_classes(surface: Tensor, points: Tensor, spacing: Tensor) -> Tensor:
    closeness = -0.5 * (torch.cdist(surface, points) / (_TARGET_WIDTH * spacing)).square()
    # The floor keeps far points out of the denormal range, where CPUs are many times slower.
    return (closeness - closeness.amax(dim=-1, keepdim=True)).clamp(min=-20).softmax(dim=-1)


def _fit_anchors(surface: Tensor, points: Tensor, spacing: Tensor) -> Tensor:
    """A mean of surface points lies inside the part. Uncorrected, that puts every pose 1 to 2% too near."""
    soft = _soft_classes(surface, points, spacing)
    normal = soft.T @ soft + 0.2 * torch.eye(len(points))
    return points + torch.linalg.solve(normal, soft.T @ (surface - soft @ points))


def pooled(cells: Tensor, mask: Tensor) -> Tensor:
    """The feature vector (B, width): the mean of the cells that show the part."""
    return (cells * mask[..., None]).sum(dim=(1, 2)) / (mask.sum(dim=(1, 2))[:, None] + 1e-3)


class PoseEncoder(nn.Module):
    points: Tensor
    """(K, 3) surface points, as `to_atlas` gives them."""
    spacing: Tensor
    """() mean distance between neighbouring points, in diameters."""
    anchors: Tensor
    """(K, 3) what is averaged to decode a point: `points`, moved so that soft targets decode to their own point."""

    def __init__(
        self, config: NetworkConfig, parts: Sequence[Part], input_spec: InputSpec, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.config, self.parts, self.input_spec = config, list(parts), input_spec
        layout: Any = create_timm_model(config.backbone, False, features_only=True).feature_info
        reductions = layout.reduction()
        require(
            set(_REDUCTIONS) <= set(reductions),
            f"network.backbone {config.backbone} has strides {reductions}. Use one with 4, 8 and 16, such as a ResNet.",
        )
        stages = [reductions.index(reduction) for reduction in _REDUCTIONS]
        self.backbone = create_timm_model(
            config.backbone,
            config.pretrained,
            features_only=True,
            out_indices=stages,
            in_chans=6 if input_spec.inputs == "rgbd" else 3,
        )
        fine, middle, self.deep_channels = (layout.channels()[stage] for stage in stages)
        width = config.width
        self.from_deep, self.from_middle = _block(self.deep_channels, 2 * width, 1), _block(middle, 2 * width, 1)
        self.mix_middle, self.from_fine = _block(2 * width, width, 3), _block(fine, width, 1)
        self.mix_fine = _block(width, width, 3)
        self.vote_head, self.surface_head = nn.Linear(width, 4), nn.Linear(width, config.points * len(parts))
        with torch.no_grad():
            self.vote_head.weight.mul_(0.1)
            self.vote_head.bias.copy_(torch.tensor([-2.0, 0, 0, 0]))

        def laid_out(draw: Callable[[Part], np.ndarray]) -> list[Tensor]:
            return [torch.from_numpy(to_atlas(draw(part), parts, at)).float() for at, part in enumerate(parts)]

        points = laid_out(lambda part: part.surface_points(config.points, rng))
        samples = laid_out(lambda part: part.random_points(20 * config.points, rng))
        self.register_buffer("points", torch.cat(points))
        self.register_buffer("spacing", torch.cat([torch.cdist(it, it).kthvalue(2).values for it in points]).mean())
        anchors = [_fit_anchors(*pair, self.spacing) for pair in zip(samples, points, strict=True)]
        self.register_buffer("anchors", torch.cat(anchors))

    @property
    def part(self) -> Part:
        return self.parts[0]

    def soft_classes(self, surface: Tensor) -> Tensor:
        """Soft targets (N, K) for points (N, 3) of the atlas."""
        return _soft_classes(surface, self.points, self.spacing)

    def from_atlas(self, surface: Tensor) -> tuple[Tensor, Tensor]:
        """Which part (...) each point (..., 3) is on, and the point in diameters from that part's centre."""
        index = (surface[..., 0] / _PART_GAP).round().clamp(0, len(self.parts) - 1)
        return index.long(), surface - index[..., None] * surface.new_tensor([_PART_GAP, 0, 0])

    def forward(self, images: Tensor) -> Activations:
        """`images` is (B, C, H, W) in 0 to 1 (RGB, then any `relief`), with sides that are multiples of 16."""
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
        """Each cell's surface point (..., 3), in the atlas, and its certainty (...).

        Averaging around the likeliest point, and only there, resolves finer than the points' spacing without
        blending rival explanations.
        """
        chances = self.surface_head(cells).softmax(dim=-1)
        lengths = self.points.square().sum(dim=-1)
        gaps = lengths[:, None] + lengths - 2 * self.points @ self.points.T
        near = chances * (gaps < (2.6 * self.spacing) ** 2).float()[chances.argmax(dim=-1)]
        sums = near @ functional.pad(self.anchors, (0, 1), value=1.0)
        return sums[..., :3] / sums[..., 3:], sums[..., 3]

    def maps(self, images: Tensor) -> tuple[Tensor, ...]:
        """The fields of `runtime.maps.Maps`, batched."""
        cells = self(images).decoder
        votes = self.votes(cells)
        mask, size = votes.mask_logit.sigmoid(), votes.log_size.clamp(-3, 3).exp() * REFERENCE_SIZE
        rows, columns = (torch.arange(count, device=cells.device) for count in cells.shape[1:3])
        places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) * STRIDE + (STRIDE - 1) / 2
        surface, certainty = self.surface(cells)
        index, surface = self.from_atlas(surface)
        frames = surface.new_tensor([[*part.centre.tolist(), part.diameter] for part in self.parts])[index]
        surface = surface * frames[..., 3:] + frames[..., :3]
        maps = mask, places + votes.offset * size[..., None], size, surface, certainty, pooled(cells, mask), index
        return maps[: len(output_names(len(self.parts)))]

    def blueprint(self) -> dict[str, Any]:
        """All that `rebuild` needs beside the weights, as plain values and tensors."""
        first, *others = (
            {name: torch.from_numpy(it.copy()) if isinstance(it, np.ndarray) else it for name, it in arrays.items()}
            for arrays in map(Part.arrays, self.parts)
        )
        return {
            "network": to_stored(self.config),
            "optics": to_stored(self.input_spec),
            "part": first,
            "more_parts": others,
        }

    @classmethod
    def rebuild(cls, checkpoint: dict[str, Any]) -> Self:
        """The encoder in a checkpoint, ready for inference."""
        blueprint = checkpoint["encoder"]
        arrays: list[dict[str, Any]] = [
            {name: value.numpy() if isinstance(value, Tensor) else value for name, value in part.items()}
            for part in (blueprint["part"], *blueprint.get("more_parts", []))
        ]
        config = replace(NetworkConfig(**blueprint["network"]), pretrained=False)
        encoder = cls(
            config, [Part(**one) for one in arrays], InputSpec(**blueprint["optics"]), np.random.default_rng(0)
        )
        weights = checkpoint["state_dict"].items()
        encoder.load_state_dict({key.removeprefix("encoder."): v for key, v in weights if key.startswith("encoder.")})
        return encoder.eval()
