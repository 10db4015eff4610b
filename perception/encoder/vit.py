"""A vision transformer as a pose encoder's backbone."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.weights import create_timm_model

_STRIDE = 16


class WindowedViT(nn.Module):
    """Gives a ViT's last feature map at stride 16, for images of any size that is a multiple of 16.

    A large image is cut into windows of the training crops' size. So the tokens attend as they did in training, and
    the time grows only with the area.
    """

    def __init__(self, name: str, pretrained: bool, in_channels: int, window: int, patch: int) -> None:
        super().__init__()
        self._window = window
        self._input_side = window // _STRIDE * patch
        self.model: Any = create_timm_model(
            name, pretrained, features_only=True, out_indices=[-1], in_chans=in_channels, img_size=self._input_side
        )

    def forward(self, images: Tensor) -> Tensor:
        """Returns (B, D, H/16, W/16) for normalized images (B, C, H, W)."""
        count, channels, height, width = images.shape
        side = self._window
        rows = (height + side - 1) // side
        columns = (width + side - 1) // side
        padded = functional.pad(images, (0, columns * side - width, 0, rows * side - height))
        windows = padded.reshape(count, channels, rows, side, columns, side).permute(0, 2, 4, 1, 3, 5)
        windows = windows.reshape(-1, channels, side, side)
        (features,) = self.model(functional.interpolate(windows, self._input_side, mode="bilinear"))

        depth, tokens = features.shape[1:3]
        features = features.reshape(count, rows, columns, depth, tokens, tokens).permute(0, 3, 1, 4, 2, 5)
        features = features.reshape(count, depth, rows * tokens, columns * tokens)
        return features[:, :, : height // _STRIDE, : width // _STRIDE]
