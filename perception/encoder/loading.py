"""Opens a checkpoint's encoder, of whichever kind it is."""

from collections.abc import Mapping
from typing import Any

from perception.encoder.pose import PoseEncoder
from perception.encoder.visuomotor import VisuomotorEncoder

Encoder = PoseEncoder | VisuomotorEncoder


def is_visuomotor(checkpoint: Mapping[str, Any]) -> bool:
    return "visuomotor" in checkpoint["encoder"]


def rebuild_encoder(checkpoint: Mapping[str, Any]) -> Encoder:
    """Returns the encoder in eval mode, from what `read_checkpoint(path, "encoder")` gave."""
    if is_visuomotor(checkpoint):
        return VisuomotorEncoder.rebuild(checkpoint)
    return PoseEncoder.rebuild(checkpoint)
