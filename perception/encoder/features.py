"""Either kind of encoder as a frozen feature extractor, for use inside other people's networks and trainers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from perception.encoder.loading import rebuild_encoder
from perception.encoder.pose import PoseEncoder
from perception.encoder.pose_features import PoseFeatures
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import UserError, require
from perception.formats.checkpoints import read_checkpoint

_CHECKPOINTS_IN_FOLDER = ("best.ckpt", "encoder/best.ckpt")  # Of a training, and of a run.


class VisuomotorFeatures(nn.Module):
    """A visuomotor encoder's feature vector. It is the same whichever camera took the image."""

    def __init__(self, encoder: VisuomotorEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.inputs = encoder.spec.inputs
        self.feature_dim = encoder.feature_dim
        self.image_size = (encoder.spec.width, encoder.spec.height)

    def forward(self, images: Tensor | None = None, depth: Tensor | None = None) -> Tensor:
        return self.encoder.encode(images_or_blank(images, depth), depth).features


def images_or_blank(images: Tensor | None, depth: Tensor | None) -> Tensor:
    """Returns `images`, or black ones (N, H, W, 3) for an encoder that sees only `depth` (N, H, W)."""
    if images is not None:
        return images
    assert depth is not None
    return torch.zeros_like(depth, dtype=torch.uint8)[..., None].expand(-1, -1, -1, 3)


class FrozenEncoder(nn.Module):
    """Checks raw images, and gives their features. It stays in eval mode, and passes no gradient.

    Attributes:
        feature_dim: D, the length of a feature vector.
        inputs: What it sees: "rgb", "depth" or "rgbd".
        image_size: The width and height to which it reduces images.
    """

    def __init__(self, network: PoseFeatures | VisuomotorFeatures) -> None:
        super().__init__()
        self.network = network
        self.feature_dim = network.feature_dim
        self.inputs = network.inputs
        self.image_size = network.image_size
        self.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode, so that a parent's `train()` cannot move the batch norm statistics."""
        return super().train(False)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Does not descend, so that a parent's `apply(init_weights)` leaves the trained weights alone."""
        fn(self)
        return self

    @torch.no_grad()
    def forward(self, images: Tensor | np.ndarray | None = None, depth: Tensor | np.ndarray | None = None) -> Tensor:
        """Returns features (N, D) float32, on the module's device.

        Args:
            images: (N, H, W, 3) uint8 RGB of any size. An alpha channel is dropped. Not needed if it sees only depth.
            depth: (N, H, W) or (N, H, W, 1) metres along z, if it sees depth. 0, inf and NaN mean no reading.
        """
        rgb = self._checked_images(images) if self.inputs != "depth" else None
        metres = self._checked_depth(depth) if self.inputs != "rgb" else None
        if rgb is not None and metres is not None:
            require(
                rgb.shape[:3] == metres.shape,
                f"The images are {tuple(rgb.shape)} and the depth is {tuple(metres.shape)}. Align the two.",
            )
        return self.network(rgb, metres).float()

    def _checked_images(self, images: Tensor | np.ndarray | None) -> Tensor:
        if images is None:
            raise UserError("This encoder needs images. Give (N, H, W, 3) uint8 RGB.")
        batch = self._on_device(images)
        shape = tuple(batch.shape)
        require(
            batch.dtype == torch.uint8,
            f"The images are {batch.dtype}. Give raw uint8 from 0 to 255: the encoder normalizes them itself.",
        )
        require(batch.ndim == 4, f"The images are {shape}. Give a batch (N, H, W, 3); for one image, image[None].")
        if shape[3] not in (3, 4):
            fix = "They look channels-first: use images.permute(0, 2, 3, 1)." if shape[1] in (3, 4) else "Give RGB."
            raise UserError(f"The images are {shape}, and must be (N, H, W, 3). {fix}")
        return batch[..., :3]

    def _checked_depth(self, depth: Tensor | np.ndarray | None) -> Tensor:
        if depth is None:
            raise UserError(f"This encoder was trained on {self.inputs}. Give depth=, as (N, H, W) metres.")
        batch = self._on_device(depth)
        if batch.ndim == 4:
            batch = batch.squeeze(3)
        require(
            batch.ndim == 3 and batch.is_floating_point(),
            f"The depth is {batch.dtype} {tuple(batch.shape)}. Give (N, H, W) floats, in metres.",
        )
        return batch.float().nan_to_num(0, 0, 0).clamp(min=0)

    def _on_device(self, array: Tensor | np.ndarray) -> Tensor:
        # The copy allows the flipped and read-only arrays that renderers return.
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
        return tensor.to(next(self.parameters()).device)


def frozen_encoder(checkpoint: Mapping[str, Any]) -> FrozenEncoder:
    """`checkpoint` is what `read_checkpoint` returns for an encoder."""
    with torch.random.fork_rng(devices=[]):  # Building a network draws its first weights from the caller's stream.
        encoder = rebuild_encoder(checkpoint)
    if isinstance(encoder, PoseEncoder):
        return FrozenEncoder(PoseFeatures(encoder))
    return FrozenEncoder(VisuomotorFeatures(encoder))


def find_checkpoint(path: Path) -> Path:
    """Returns the encoder's checkpoint that `path` names: itself, or the best one of a training or a run."""
    require(
        path.suffix.lower() != ".onnx", f"{path} is an ONNX file. Give the encoder's checkpoint, such as best.ckpt."
    )
    if not path.is_dir():
        return path
    for name in _CHECKPOINTS_IN_FOLDER:
        if (path / name).is_file():
            return path / name
    raise UserError(f"{path} holds no best.ckpt. Give a checkpoint that `fit` wrote, or its folder.")


def load_frozen_encoder(path: Path) -> FrozenEncoder:
    return frozen_encoder(read_checkpoint(find_checkpoint(path), "encoder"))
