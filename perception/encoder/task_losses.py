"""The supervised losses of either kind of encoder."""

from torch import Tensor

from perception.encoder.loading import Encoder
from perception.encoder.targets import supervised_losses
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.encoder.visuomotor_losses import visuomotor_losses


def task_losses(encoder: Encoder, features: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weighted losses by name, from the decoder's features (B, h, w, width) of the labelled images."""
    if isinstance(encoder, VisuomotorEncoder):
        return visuomotor_losses(encoder, features, batch)
    return supervised_losses(encoder, features, batch)
