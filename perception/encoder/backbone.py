"""Any timm model as a visuomotor encoder's backbone, with a feature-pyramid decoder on top."""

from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.pose import IMAGENET_MEAN, IMAGENET_STD, NetworkConfig, conv_block
from perception.encoder.weights import create_timm_model, timm_name, untrained_model
from perception.runtime.pose.maps import STRIDE

_STEM_CHANNELS = 32


class FeaturePyramid(nn.Module):
    """Turns images into one feature map of stride 4.

    A backbone that has no map so fine, such as a ViT, gets a small convolutional stem beside it.
    """

    def __init__(self, config: NetworkConfig, in_channels: int, height: int, width: int) -> None:
        super().__init__()
        self.is_frozen = config.frozen
        name = timm_name(config.backbone)
        probe = untrained_model(name)
        strides = probe.feature_info.reduction()
        stages = _chosen_stages(strides, config.max_stride)

        options: dict[str, Any] = {}
        self.input_size = (height, width)
        if probe.pretrained_cfg.get("fixed_input_size"):
            # Such a model is built for one size, which its patches must tile.
            patch = max(strides)
            self.input_size = (max(1, round(height / patch)) * patch, max(1, round(width / patch)) * patch)
            options["img_size"] = self.input_size
        self.backbone = create_timm_model(
            name, config.pretrained, features_only=True, out_indices=stages, in_chans=in_channels, **options
        )
        self.backbone.requires_grad_(not config.frozen)
        self._is_channels_last = str(getattr(self.backbone, "output_fmt", "")).endswith("NHWC")
        self.has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.backbone.modules())

        channels = [probe.feature_info.channels()[stage] for stage in stages]
        self.stem: nn.Module | None = None
        if strides[stages[0]] > STRIDE:
            self.stem = nn.Sequential(
                conv_block(in_channels, _STEM_CHANNELS, 3, stride=2),
                conv_block(_STEM_CHANNELS, _STEM_CHANNELS, 3, stride=2),
            )
            channels.insert(0, _STEM_CHANNELS)
        self.laterals = nn.ModuleList(conv_block(count, config.width, 1) for count in channels)
        self.mixers = nn.ModuleList(conv_block(config.width, config.width, 3) for _ in channels[1:])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_frozen:
            self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Returns (B, width, H/4, W/4) for images (B, C, H, W) from 0 to 1."""
        images = (images - IMAGENET_MEAN) / IMAGENET_STD
        backbone_input = images
        if tuple(images.shape[2:]) != self.input_size:
            backbone_input = functional.interpolate(images, self.input_size, mode="bilinear")
        levels = list(self.backbone(backbone_input))
        if self._is_channels_last:
            levels = [level.permute(0, 3, 1, 2) for level in levels]
        if self.stem is not None:
            levels.insert(0, self.stem(images))

        merged = self.laterals[-1](levels[-1])
        for index in reversed(range(len(levels) - 1)):
            lateral = self.laterals[index](levels[index])
            merged = self.mixers[index](lateral + functional.interpolate(merged, lateral.shape[2:], mode="bilinear"))
        output_size = (images.shape[2] // STRIDE, images.shape[3] // STRIDE)
        if tuple(merged.shape[2:]) != output_size:  # Some backbones lose a border to unpadded convolutions.
            merged = functional.interpolate(merged, output_size, mode="bilinear")
        return merged


def _chosen_stages(strides: list[int], max_stride: int) -> list[int]:
    """Returns the last stage of each stride from 4 to `max_stride`, or else that of the finest stride."""
    last_stage_by_stride = {stride: stage for stage, stride in enumerate(strides) if stride >= STRIDE}
    stages = [stage for stride, stage in last_stage_by_stride.items() if stride <= max_stride]
    return stages or [last_stage_by_stride[min(last_stage_by_stride)]]
