"""Visual sim-to-real transfer: domain-randomized rendering, domain adaptation, pose estimation and policy learning."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perception.encoder.features import FrozenEncoder

__version__ = "0.1.0"
__all__ = ["load_encoder"]


def load_encoder(checkpoint: str | Path) -> "FrozenEncoder":
    """Opens a trained encoder as a frozen `torch.nn.Module`, from images (N, H, W, 3) uint8 RGB to (N, D) float32.

    `checkpoint` is a file that `fit` wrote, or the folder of a training or of a run.
    """
    from perception.encoder.features import load_frozen_encoder  # The robot has no torch.

    return load_frozen_encoder(Path(checkpoint))
