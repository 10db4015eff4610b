"""Pretrained networks from timm."""

from typing import Any

import torch
from torch import nn

from perception.errors import UserError, require

_CONNECT_SECONDS = 5
_BACKBONE_ALIASES = {
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "dinov2-base": "vit_base_patch14_dinov2.lvd142m",
    "dinov2-large": "vit_large_patch14_dinov2.lvd142m",
}


def timm_name(backbone: str) -> str:
    """timm's name for a value of `network.backbone`."""
    return _BACKBONE_ALIASES.get(backbone.removeprefix("facebook/"), backbone)


def untrained_model(name: str) -> Any:
    """Builds a model only to read its strides and channels, without moving the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        model: Any = create_timm_model(name, pretrained=False, features_only=True)
    if not model.feature_info.reduction():
        raise UserError(f"network.backbone {name} gives no feature maps. Use another, such as resnet18.a1_in1k.")
    return model


def cached_weights(hub_id: str) -> str | None:
    """The file of a model's weights, or None if they must be downloaded and the hub answers.

    Without a network, the hub's client would keep trying for a minute. This raises at once.
    """
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(hub_id, "model.safetensors")
    if isinstance(cached, str):
        return cached
    if not isinstance(huggingface_hub.try_to_load_from_cache(hub_id, "pytorch_model.bin"), str):
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=_CONNECT_SECONDS)
    return None


def create_timm_model(name: str, pretrained: bool, **options: Any) -> nn.Module:
    """Calls `timm.create_model`, and turns an unknown name or a failed download into a message for the user."""
    import timm

    # Only registered names: others make timm fetch a config, and a name can come from a checkpoint.
    require(timm.is_model(name), f"{name} is not a timm model. Use a name such as resnet18.a1_in1k.")
    try:
        source = timm.get_pretrained_cfg(name) if pretrained else None
        if source and source.hf_hub_id and (cached := cached_weights(source.hf_hub_id)):
            options["pretrained_cfg_overlay"] = {"file": cached}
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub client's errors vary with its version and the transport.
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(
            f"{name} could not be loaded ({cause}). "
            "Its weights come from huggingface.co once: connect, or copy ~/.cache/huggingface from another machine."
        ) from error
