"""Camera artefacts for each image (albumentations), and colour changes for whole batches (kornia)."""

import os
from dataclasses import dataclass, replace
from math import inf
from typing import Self

import numpy as np
import torch
from kornia import enhance
from torch import Tensor

from perception.formats.configs import check_bounds

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Or importing it asks the network for a newer version.

_AMOUNTS = ("shift", "blur_prob", "jpeg_prob", "noise", "vignetting")
_FACTORS = ("zoom", "part_gain", "exposure", "white_balance", "gamma", "saturation")


@dataclass
class AugmentConfig:
    roll_deg: float = 15.0
    """Largest turn of an image in its plane."""
    zoom: float = 1.08
    """Largest change of scale, in or out."""
    shift: float = 0.04
    """Largest shift, over the image's side."""
    part_gain: float = 1.45
    """Largest change in the part's brightness against its surroundings, up or down."""
    blur_prob: float = 0.45
    """Share of images that are defocused or smeared."""
    jpeg_prob: float = 0.15
    """Share of images with JPEG artefacts."""
    noise: float = 0.03
    """Largest deviation of pixel noise, where 1 is white."""
    exposure: float = 1.35
    """Largest change of brightness, up or down."""
    white_balance: float = 1.1
    """Largest change of one channel's gain."""
    gamma: float = 1.35
    """Largest gamma, or its inverse."""
    saturation: float = 1.45
    """Largest change of saturation, up or down."""
    vignetting: float = 0.0
    """Largest share of the light that is lost across an image. Small views see little of it, so it is off."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, *_AMOUNTS)
        check_bounds(self, 1, inf, *_FACTORS)
        check_bounds(self, 0, 180, "roll_deg")

    def narrowed(self, width: float) -> Self:
        """With each range cut to the share `width` of itself."""
        amounts = {name: getattr(self, name) * width for name in (*_AMOUNTS, "roll_deg")}
        return replace(self, **amounts, **{name: getattr(self, name) ** width for name in _FACTORS})


class CameraArtefacts:
    def __init__(self, config: AugmentConfig) -> None:
        import albumentations

        softeners = [
            albumentations.GaussianBlur(sigma_limit=(0.4, 1.2), p=0.75),
            # A smear that is not centred would move the part away from its labels.
            albumentations.MotionBlur(blur_limit=(3, 5), allow_shifted=False, direction_range=(0, 0), p=0.25),
        ]
        self._chain = albumentations.Compose(
            [
                albumentations.OneOf(softeners, p=config.blur_prob),
                albumentations.ImageCompression(quality_range=(50, 95), p=config.jpeg_prob),
            ]
        )

    def __call__(self, images: list[np.ndarray], rng: np.random.Generator, share: float = 1.0) -> np.ndarray:
        """(B, S, S, 3) uint8 from B such images, of which the share `share` may be changed."""
        self._chain.set_random_seed(int(rng.integers(2**31)))
        return np.stack([self._chain(image=image)["image"] if rng.random() < share else image for image in images])


def to_float(images: Tensor) -> Tensor:
    """(B, S, S, 3) uint8 to (B, 3, S, S) in 0 to 1, laid out channels last."""
    return images.permute(0, 3, 1, 2) / 255


def recolour(images: Tensor, config: AugmentConfig, generator: torch.Generator) -> Tensor:
    """Random exposure, colour and noise on (B, 3, S, S) in 0 to 1, on the generator's device."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(len(images), *shape, generator=generator, device=images.device)

    def factor(largest: float, *shape: int) -> Tensor:
        return largest ** (2 * uniform(*shape) - 1)

    images = images.contiguous()  # Broadcasting over three interleaved channels is several times slower.
    images = enhance.adjust_saturation_with_gray_subtraction(images, factor(config.saturation))
    images = enhance.adjust_gamma(images.clamp(min=1e-3), factor(config.gamma), factor(config.exposure))
    if config.vignetting:  # The lens's axis may be anywhere in a view, or beside it.
        down, across = (
            (torch.linspace(-1, 1, side, device=images.device) - 4 * uniform(1, 1) + 2).square()
            for side in images.shape[2:]
        )
        off_axis = down[..., None] + across[:, :, None]
        images = images * (1 - config.vignetting * uniform(1, 1, 1) * off_axis / off_axis.amax((2, 3), keepdim=True))
    noise = torch.randn(images.shape, generator=generator, device=images.device) * config.noise * uniform(1, 1, 1) ** 2
    images = (images * factor(config.white_balance, 3, 1, 1) + noise).clamp(0, 1)
    return images.contiguous(memory_format=torch.channels_last)
