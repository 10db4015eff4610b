"""The pose encoder: one network that both detects the part in a reduced frame, and gives correspondences in a crop.

It is a timm backbone with a small feature-pyramid decoder. At each pixel of the stride-4 feature map, linear heads
predict the mask, a vote for the part's centre and size, and the point of the part's surface that is seen there. One
more predicts the visible and the amodal mask of a crop's central instance, at the image's own resolution.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.checkpoint import EncoderBlueprint, encoder_weights, part_from_stored, part_to_stored
from perception.encoder.column import Column
from perception.encoder.surface import PART_GAP, fit_anchors, fourier_features, mean_spacing, soft_labels, to_atlas
from perception.encoder.vit import WindowedViT
from perception.encoder.weights import create_timm_model, timm_name
from perception.errors import require
from perception.formats.configs import check_bounds, to_stored
from perception.formats.model_metadata import StoredInputSpec
from perception.geometry.part import Part
from perception.runtime.pose.maps import STRIDE, InputSpec, output_names
from perception.runtime.pose.settings import CURRENT_VERSION, EstimatorSettings

IMAGENET_MEAN = 0.449
"""ImageNet's mean, averaged over the channels."""
IMAGENET_STD = 0.226
"""ImageNet's standard deviation, averaged over the channels."""
REFERENCE_SIZE = 64.0
"""The apparent diameter, in pixels, at which the size output is zero."""

_BACKBONE_STRIDES = (4, 8, 16)
_STEM_CHANNELS = (32, 64, 128)  # At strides 2, 4 and 8.
_INITIAL_MASK_LOGIT = -2.0  # Most pixels are background.
_INITIAL_INSTANCE_LOGIT = -1.0
_INITIAL_VOTE_WEIGHT_SCALE = 0.1
_INITIAL_SURFACE_WEIGHT = 0.25
_MAX_LOG_SIZE = 3
_ANCHOR_SAMPLES_PER_POINT = 20
_DECODING_RADIUS = 2.6  # In point spacings, around the likeliest point.


@dataclass
class NetworkConfig:
    backbone: str = "resnet18.a1_in1k"
    """A timm model, or `dinov2`. A pose encoder needs strides 4, 8 and 16, or a plain ViT."""
    pretrained: bool = True
    """Start from its ImageNet weights, which are downloaded once."""
    width: int = 64
    """Channels of the decoder, and the length of a pose encoder's feature vector."""
    points: int = 512
    """Surface points of each part, among which each feature-map pixel is classified."""
    frozen: bool = False
    """Keep the backbone's weights and batch statistics as they are, and train only the decoder and the heads."""
    keypoints: int = 8
    """The keypoints that a visuomotor encoder finds for itself, when it is trained on a plain folder."""
    max_stride: int = 16
    """A visuomotor encoder drops the backbone's coarser stages, which cost much and say little about position."""

    def __post_init__(self) -> None:
        check_bounds(self, 8, inf, "width", "points")
        check_bounds(self, 1, 256, "keypoints")
        check_bounds(self, 4, 64, "max_stride")


class Activations(NamedTuple):
    deep: Tensor
    """(B, D, H/16, W/16) the backbone's last features, which domain adaptation aligns."""
    decoder: Tensor
    """(B, H/4, W/4, width) the feature map that the heads read."""


class Votes(NamedTuple):
    """What each feature-map pixel predicts for detection."""

    mask_logit: Tensor
    """(...) of the probability that the pixel shows a part."""
    offset: Tensor
    """(..., 2) from the pixel to the part's centre, in apparent diameters."""
    log_size: Tensor
    """(...) the log of the apparent diameter over REFERENCE_SIZE."""


def masked_average(feature_map: Tensor, mask: Tensor) -> Tensor:
    """Returns the feature vector (B, width): the mean of a feature map (B, h, w, width) under a mask (B, h, w)."""
    weighted_sum = (feature_map * mask[..., None]).sum(dim=(1, 2))
    total_weight = mask.sum(dim=(1, 2))[:, None]
    return weighted_sum / (total_weight + 1e-3)


def conv_block(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def _make_backbone(
    config: NetworkConfig, in_channels: int, size: int
) -> tuple[nn.Module, nn.ModuleList | None, list[int]]:
    """Returns a backbone, its stem if it needs one, and the channels of their maps at strides 4, 8 and 16.

    A ViT has only the last of those maps. The stem's two stages give the others.
    """
    name = timm_name(config.backbone)
    probe: Any = create_timm_model(name, pretrained=False, features_only=True)
    strides = probe.feature_info.reduction()
    channels = probe.feature_info.channels()
    if len(set(strides)) == 1 and probe.pretrained_cfg.get("fixed_input_size"):
        first, fine, middle = _STEM_CHANNELS
        stages = [
            nn.Sequential(
                conv_block(in_channels, first, 3, 2), conv_block(first, fine, 3, 2), conv_block(fine, fine, 3)
            ),
            nn.Sequential(conv_block(fine, middle, 3, 2), conv_block(middle, middle, 3)),
        ]
        transformer = WindowedViT(name, config.pretrained, in_channels, size, patch=strides[0])
        return transformer, nn.ModuleList(stages), [fine, middle, channels[-1]]

    require(
        set(_BACKBONE_STRIDES) <= set(strides) and not probe.pretrained_cfg.get("fixed_input_size"),
        f"network.backbone {config.backbone} does not give strides 4, 8 and 16 for images of any size. "
        "Use a convolutional network such as a ResNet, or a plain ViT such as dinov2.",
    )
    indices = [strides.index(stride) for stride in _BACKBONE_STRIDES]
    backbone = create_timm_model(name, config.pretrained, features_only=True, out_indices=indices, in_chans=in_channels)
    return backbone, None, [channels[index] for index in indices]


class PoseEncoder(nn.Module):
    """The network for one or more rigid parts. `encoder.surface` explains its surface points and their atlas."""

    points: Tensor
    """(K, 3) the surface points that are the classes, in the atlas."""
    spacing: Tensor
    """() the mean distance between neighbouring points, in diameters."""
    anchors: Tensor
    """(K, 3) what is averaged to decode a point: `points`, moved so that soft labels decode to their own location."""
    neighbours: Tensor
    """(K, M) the indices of each point's nearest points."""
    neighbour_anchors: Tensor
    """(K, M, 4) their anchors and a 1, or zeros for those that are too far away to be averaged with it."""

    def __init__(
        self,
        config: NetworkConfig,
        parts: Sequence[Part],
        input_spec: InputSpec,
        rng: np.random.Generator,
        estimator_settings: EstimatorSettings | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.parts = list(parts)
        self.input_spec = input_spec
        self.estimator_settings = estimator_settings or EstimatorSettings(CURRENT_VERSION)

        in_channels = 6 if input_spec.inputs == "rgbd" else 3
        self.backbone, self.stem, channels = _make_backbone(config, in_channels, input_spec.size)
        self.backbone.requires_grad_(not config.frozen)
        fine_channels, middle_channels, self.deep_channels = channels

        width = config.width
        self.from_deep = conv_block(self.deep_channels, 2 * width, 1)
        self.from_middle = conv_block(middle_channels, 2 * width, 1)
        self.mix_middle = conv_block(2 * width, width, 3)
        self.from_fine = conv_block(fine_channels, width, 1)
        self.mix_fine = conv_block(width, width, 3)

        self.vote_head = nn.Linear(width, 4)
        self.surface_head = nn.Linear(width, config.points * len(parts))
        with torch.no_grad():
            self.vote_head.weight.mul_(_INITIAL_VOTE_WEIGHT_SCALE)
            self.vote_head.bias.copy_(torch.tensor([_INITIAL_MASK_LOGIT, 0, 0, 0]))
        if self.estimator_settings.has_instance_masks:
            self.instance_mask_head = nn.Conv2d(width, 2 * STRIDE**2, 3, padding=1)
            nn.init.constant_(cast(Tensor, self.instance_mask_head.bias), _INITIAL_INSTANCE_LOGIT)

        self.column: Column | None = None
        self._column_inputs = (in_channels, channels)
        self._register_surface_points(rng)
        with torch.no_grad():
            self.surface_head.weight.copy_(_INITIAL_SURFACE_WEIGHT * fourier_features(self.points, width, rng))

    def _register_surface_points(self, rng: np.random.Generator) -> None:
        points_by_part = []
        for index, part in enumerate(self.parts):
            mesh_points = part.surface_points(self.config.points, rng)
            points_by_part.append(torch.from_numpy(to_atlas(mesh_points, self.parts, index)).float())
        self.register_buffer("points", torch.cat(points_by_part))
        self.register_buffer("spacing", mean_spacing(points_by_part))

        anchors_by_part = []
        for index, part in enumerate(self.parts):
            mesh_samples = part.random_points(_ANCHOR_SAMPLES_PER_POINT * self.config.points, rng)
            samples = torch.from_numpy(to_atlas(mesh_samples, self.parts, index)).float()
            anchors_by_part.append(fit_anchors(samples, points_by_part[index], self.spacing))
        self.register_buffer("anchors", torch.cat(anchors_by_part))
        self._register_neighbours()
        self.register_load_state_dict_post_hook(PoseEncoder._register_neighbours)

    def _register_neighbours(self, *_: object) -> None:
        distances = torch.cdist(self.points, self.points)
        radius = _DECODING_RADIUS * self.spacing
        nearest, neighbours = distances.topk(int((distances < radius).sum(dim=1).max()), largest=False)
        # With a column of ones, one product gives both the weighted sum and the sum of the weights.
        anchors = functional.pad(self.anchors, (0, 1), value=1.0)[neighbours] * (nearest < radius)[..., None]
        self.register_buffer("neighbours", neighbours, persistent=False)
        self.register_buffer("neighbour_anchors", anchors, persistent=False)

    def add_column(self, width: int) -> None:
        """Makes it a progressive network, in which only the new column is trained."""
        self.requires_grad_(False)
        self.column = Column(*self._column_inputs, self.config.width, width)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.column is not None:
            for layer in self.children():
                layer.train(mode and layer is self.column)
        if self.config.frozen:
            self.backbone.eval()
        return self

    @property
    def part(self) -> Part:
        """The first of the parts."""
        return self.parts[0]

    @property
    def output_names(self) -> list[str]:
        """Of the results of `maps`."""
        return output_names(len(self.parts), self.estimator_settings.has_instance_masks)

    def soft_labels(self, surface: Tensor) -> Tensor:
        """Returns the classification targets (N, K) for locations (N, 3) in the atlas."""
        return soft_labels(surface, self.points, self.spacing)

    def from_atlas(self, surface: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the index (...) of the part that each location (..., 3) is on, and the location on that part.

        The latter is (..., 3), in diameters from the part's centre.
        """
        part_index = (surface[..., 0] / PART_GAP).round().clamp(0, len(self.parts) - 1)
        return part_index.long(), surface - part_index[..., None] * surface.new_tensor([PART_GAP, 0, 0])

    def forward(self, images: Tensor) -> Activations:
        """`images` is (B, C, H, W) in 0 to 1, with sides that are multiples of 16: RGB, `depth.relief`, or both."""
        images = (images - IMAGENET_MEAN) / IMAGENET_STD
        if self.stem is None:
            fine, middle, deep = self.backbone(images)
        else:
            fine = self.stem[0](images)
            middle = self.stem[1](fine)
            deep = self.backbone(images)
        merged = self.from_middle(middle) + functional.interpolate(self.from_deep(deep), middle.shape[2:])
        merged = self.mix_middle(merged)
        merged = self.from_fine(fine) + functional.interpolate(merged, fine.shape[2:])
        merged = self.mix_fine(merged)
        if self.column is not None:
            merged = merged + self.column(images, (fine, middle, deep), merged)
        return Activations(deep, merged.permute(0, 2, 3, 1))

    def votes(self, features: Tensor) -> Votes:
        """Runs the detection head on feature-map pixels (..., width)."""
        outputs = self.vote_head(features)
        return Votes(mask_logit=outputs[..., 0], offset=outputs[..., 1:3], log_size=outputs[..., 3])

    def instance_mask_logits(self, feature_map: Tensor) -> Tensor:
        """Returns (B, 2, H, W) for the visible and the amodal mask, from a feature map (B, h, w, width)."""
        logits = self.instance_mask_head(feature_map.permute(0, 3, 1, 2))
        return functional.pixel_shuffle(logits.contiguous(), STRIDE)

    def surface(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the surface point (..., 3) in the atlas, and its certainty (...), for pixels (..., width).

        The point is the expectation over the classes near the likeliest one, and the certainty is their total
        probability. That resolves finer than the points' spacing, without blending modes that are far apart.
        """
        probabilities = self.surface_head(features).softmax(dim=-1)
        likeliest = probabilities.argmax(dim=-1)
        local_probabilities = probabilities.gather(-1, self.neighbours[likeliest])
        sums = (local_probabilities[..., None, :] @ self.neighbour_anchors[likeliest])[..., 0, :]
        return sums[..., :3] / sums[..., 3:], sums[..., 3]

    def maps(self, images: Tensor) -> tuple[Tensor, ...]:
        """Returns the fields of `runtime.pose.maps.Maps`, batched. These are the outputs of encoder.onnx."""
        feature_map = self(images).decoder
        votes = self.votes(feature_map)
        mask = votes.mask_logit.sigmoid()
        size = votes.log_size.clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp() * REFERENCE_SIZE
        pixel_centres = pixel_centres_of(feature_map)

        atlas_points, certainty = self.surface(feature_map)
        part_index, unit_points = self.from_atlas(atlas_points)
        centres_and_diameters = [[*part.centre.tolist(), part.diameter] for part in self.parts]
        centre_and_diameter = unit_points.new_tensor(centres_and_diameters)[part_index]
        surface = unit_points * centre_and_diameter[..., 3:] + centre_and_diameter[..., :3]

        outputs = {
            "mask": mask,
            "centre": pixel_centres + votes.offset * size[..., None],
            "size": size,
            "surface": surface,
            "certainty": certainty,
            "features": masked_average(feature_map, mask),
            "part": part_index,
        }
        if self.estimator_settings.has_instance_masks:
            outputs["instance_masks"] = self.instance_mask_logits(feature_map).sigmoid()
        return tuple(outputs[name] for name in self.output_names)

    def blueprint(self) -> EncoderBlueprint:
        """Returns what a checkpoint stores under "encoder", for `rebuild`."""
        blueprint: EncoderBlueprint = {
            "network": to_stored(self.config),
            "optics": cast(StoredInputSpec, to_stored(self.input_spec)),
            "part": part_to_stored(self.part),
            "more_parts": [part_to_stored(part) for part in self.parts[1:]],
            "estimator": self.estimator_settings.to_stored(),
        }
        if self.column is not None:
            blueprint["column_width"] = self.column.width
        return blueprint

    @classmethod
    def rebuild(cls, checkpoint: Mapping[str, Any]) -> Self:
        """Returns the encoder, in eval mode, from any checkpoint that has the keys of `StoredEncoder`."""
        require(
            "visuomotor" not in checkpoint["encoder"],
            "The checkpoint holds a visuomotor encoder, which estimates no pose. Give a pose encoder's.",
        )
        blueprint: EncoderBlueprint = checkpoint["encoder"]
        config = replace(NetworkConfig(**blueprint["network"]), pretrained=False)
        parts = [part_from_stored(stored) for stored in (blueprint["part"], *blueprint["more_parts"])]
        settings = EstimatorSettings.from_stored(blueprint["estimator"])
        # The seed is of no account, since the surface points are among the weights.
        encoder = cls(config, parts, InputSpec(**blueprint["optics"]), np.random.default_rng(0), settings)
        if "column_width" in blueprint:
            encoder.add_column(blueprint["column_width"])
        encoder.load_state_dict(encoder_weights(checkpoint))
        return encoder.eval()


def pixel_centres_of(feature_map: Tensor) -> Tensor:
    """Returns x and y (h, w, 2), in image pixels, of the centre of each pixel of a feature map (B, h, w, C)."""
    rows = torch.arange(feature_map.shape[1], device=feature_map.device)
    columns = torch.arange(feature_map.shape[2], device=feature_map.device)
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    return grid * STRIDE + (STRIDE - 1) / 2
