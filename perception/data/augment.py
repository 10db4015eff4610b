"""Photometric augmentation: camera artefacts for each image (albumentations), and colour for whole batches (kornia)."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Self

import numpy as np
import torch
from kornia import enhance
from torch import Tensor

from perception.formats.configs import check_bounds

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Or importing it asks the network for a newer version.

_FRACTIONS = ("contact_shadow", "shift", "blur_prob", "jpeg_prob", "noise", "vignetting")  # 0 turns these off.
_FACTORS = ("zoom", "part_gain", "exposure", "white_balance", "gamma", "saturation")  # 1 turns these off.


@dataclass(frozen=True)
class AugmentConfig:
    """The ranges of the augmentation."""

    roll_deg: float = 15.0
    """The largest rotation of an image in its plane."""
    zoom: float = 1.08
    """The largest change of scale, in or out."""
    shift: float = 0.04
    """The largest shift, as a fraction of the image's side."""
    part_gain: float = 1.45
    """The largest change in the part's brightness against its surroundings, up or down."""
    blur_prob: float = 0.45
    """Probability of defocus or motion blur."""
    lens_blur: float = 1.4
    """The largest blur of a pose encoder's renders in linear light, in pixels. It grows for a part that looks small."""
    contact_shadow: float = 0.8
    """The largest darkness of the soft shadow that the part casts on a background that is pasted behind it."""
    jpeg_prob: float = 0.15
    """Probability of JPEG artefacts."""
    noise: float = 0.03
    """The largest standard deviation of pixel noise, where 1 is white."""
    exposure: float = 1.35
    """The largest change of brightness, up or down."""
    white_balance: float = 1.1
    """The largest change of one channel's gain."""
    gamma: float = 1.35
    """The largest gamma, or its inverse."""
    saturation: float = 1.45
    """The largest change of saturation, up or down."""
    vignetting: float = 0.0
    """The largest fraction of the light that is lost across an image. Crops see little of it, so it is off."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, *_FRACTIONS)
        check_bounds(self, 1, inf, *_FACTORS)
        check_bounds(self, 0, 180, "roll_deg")
        check_bounds(self, 0, 20, "lens_blur")

    def narrowed(self, range_width: float) -> Self:
        """Returns the config with each range cut to the fraction `range_width` of itself. 0 turns all of it off."""
        fractions = {name: getattr(self, name) * range_width for name in _FRACTIONS}
        factors = {name: getattr(self, name) ** range_width for name in _FACTORS}
        sizes = {name: getattr(self, name) * range_width for name in ("roll_deg", "lens_blur")}
        return replace(self, **sizes, **fractions, **factors)


class CameraArtefacts:
    """Random blur and JPEG compression. Whole frames have been reduced, which leaves less blur than a crop has."""

    def __init__(self, config: AugmentConfig, whole_frames: bool = False) -> None:
        import albumentations

        defocus_sigma = (0.3, 0.7) if whole_frames else (0.4, 1.2)
        motion_length = (3, 3) if whole_frames else (3, 5)
        blurs = [
            albumentations.GaussianBlur(sigma_limit=defocus_sigma, p=0.75),
            # A kernel that is not centred would move the part away from its labels.
            albumentations.MotionBlur(blur_limit=motion_length, allow_shifted=False, direction_range=(0, 0), p=0.25),
        ]
        self._transform = albumentations.Compose(
            [
                albumentations.OneOf(blurs, p=config.blur_prob),
                albumentations.ImageCompression(quality_range=(50, 95), p=config.jpeg_prob),
            ]
        )

    def __call__(self, images: Sequence[np.ndarray], rng: np.random.Generator, prob: float = 1.0) -> np.ndarray:
        """Returns (B, S, S, 3) uint8 from B such images. `prob` scales the config's probabilities."""
        self._transform.set_random_seed(int(rng.integers(2**31)))
        augmented = []
        for image in images:
            if rng.random() < prob:
                image = self._transform(image=image)["image"]
            augmented.append(image)
        return np.stack(augmented)


def to_float(images: Tensor) -> Tensor:
    """Turns (B, S, S, 3) uint8 into (B, 3, S, S) floats from 0 to 1, in the channels-last memory format."""
    return images.permute(0, 3, 1, 2) / 255


def recolour(images: Tensor, config: AugmentConfig, generator: torch.Generator) -> Tensor:
    """Applies random exposure, colour and noise to images (B, 3, S, S) from 0 to 1, on the generator's device."""
    images = images.contiguous()  # Broadcasting over three interleaved channels is several times slower.
    saturation = _random_factor(config.saturation, images, generator)
    images = enhance.adjust_saturation_with_gray_subtraction(images, saturation)

    gamma = _random_factor(config.gamma, images, generator)
    exposure = _random_factor(config.exposure, images, generator)
    # kornia's adjust_gamma checks its arguments on the host, for which a GPU would have to wait.
    images = (exposure[:, None, None, None] * images.clamp(min=1e-3) ** gamma[:, None, None, None]).clamp(max=1)
    if config.vignetting:
        images = _vignette(images, config.vignetting, generator)

    unit_noise = torch.randn(images.shape, generator=generator, device=images.device)
    noise = unit_noise * config.noise * _uniform(images, generator, (1, 1, 1)) ** 2
    channel_gains = _random_factor(config.white_balance, images, generator, (3, 1, 1))
    images = (images * channel_gains + noise).clamp(0, 1)
    return images.contiguous(memory_format=torch.channels_last)


def _uniform(images: Tensor, generator: torch.Generator, shape: tuple[int, ...] = ()) -> Tensor:
    """Returns (B, *shape) draws between 0 and 1."""
    return torch.rand(len(images), *shape, generator=generator, device=images.device)


def _random_factor(largest: float, images: Tensor, generator: torch.Generator, shape: tuple[int, ...] = ()) -> Tensor:
    """Returns (B, *shape) log-uniform draws between 1 / largest and largest."""
    return largest ** (2 * _uniform(images, generator, shape) - 1)


def _vignette(images: Tensor, max_loss: float, generator: torch.Generator) -> Tensor:
    """Darkens each image with the squared distance from an optical axis, which may be inside a crop or beside it."""

    def squared_offsets(side: int) -> Tensor:
        positions = torch.linspace(-1, 1, side, device=images.device)
        return (positions - 4 * _uniform(images, generator, (1, 1)) + 2).square()

    vertical = squared_offsets(images.shape[2])
    horizontal = squared_offsets(images.shape[3])
    off_axis = vertical[..., None] + horizontal[:, :, None]
    light_lost = max_loss * _uniform(images, generator, (1, 1, 1))
    return images * (1 - light_lost * off_axis / off_axis.amax((2, 3), keepdim=True))
