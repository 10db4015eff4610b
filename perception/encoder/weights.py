"""Pretrained networks from timm."""

from typing import Any

from torch import nn

from perception.errors import UserError, require


def create_timm_model(name: str, pretrained: bool, **options: Any) -> nn.Module:
    """Calls `timm.create_model`, and turns an unknown name or a failed download into a message for the user."""
    import timm

    # Only registered names: others make timm fetch a config, and a name can come from a checkpoint.
    require(timm.is_model(name), f"{name} is not a timm model. Use a name such as resnet18.a1_in1k.")
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub client's errors vary with its version and the transport.
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(
            f"{name} could not be loaded ({cause}). "
            "Its weights come from huggingface.co once: connect, or copy ~/.cache/huggingface from another machine."
        ) from error
