"""A small CycleGAN (Zhu et al., 2017), held to the labels by a trained encoder as in CyCADA (Hoffman et al., 2018)."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.console import Progress
from perception.data.augment import to_float
from perception.encoder.loading import Encoder
from perception.encoder.task_losses import task_losses
from perception.formats.checkpoints import checkpoint_header, read_checkpoint, restore_from_spare, write_checkpoint
from perception.formats.migrations import CYCLEGAN_DISCRIMINATORS, CYCLEGAN_GENERATORS

_RENDERED_CYCLE_WEIGHT = 5.0
_REAL_CYCLE_WEIGHT = 0.5  # A render holds less information than a photo, so a photo's cycle cannot close.
_DIVERSITY_WEIGHT = 10.0  # A briefly trained generator would otherwise ignore its noise, and paint one background.
_DIVERSITY_SCALES = 4
_NOISE_CHANNELS = 8
_LEARNING_RATE = 1e-3
_ADAM_BETAS = (0.5, 0.99)
_SECONDS_BETWEEN_SAVES = 60


class TranslatorLosses(NamedTuple):
    generators: Tensor
    discriminators: Tensor


def _conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.GroupNorm(4, out_channels), nn.LeakyReLU(0.2)
    )


class Generator(nn.Module):
    """A U-Net that gives each pixel a gain and an offset. It starts as the identity, and recolours rather than moves.

    Its decoder is fed noise, since nothing else can turn a blank background into varied clutter.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_conv_block(3, 16, 2), _conv_block(16, 32, 2), _conv_block(32, 32, 2)])
        self.up = nn.ModuleList(
            [
                _conv_block(32 + _NOISE_CHANNELS, 32),
                _conv_block(64 + _NOISE_CHANNELS, 32),
                _conv_block(48 + _NOISE_CHANNELS, 16),
            ]
        )
        self.out = nn.Conv2d(16, 6, 3, padding=1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor, rng: torch.Generator) -> Tensor:
        """Translates images (B, 3, S, S) from 0 to 1. The result may leave that range."""
        return apply_changes(images, self.changes(images, rng))

    def changes(self, images: Tensor, rng: torch.Generator) -> Tensor:
        """Returns (B, 6, S/2, S/2) for `apply_changes`."""
        features = 2 * images - 1
        skips = []
        for block in self.down:
            features = block(features)
            skips.append(features)

        for level, (block, skip) in enumerate(zip(self.up, reversed(skips), strict=True)):
            size = skip.shape[2:]
            noise = torch.randn(len(skip), _NOISE_CHANNELS, *size, generator=rng, device=skip.device)
            inputs = [skip, noise.to(skip)]
            if level > 0:
                inputs.append(functional.interpolate(features, size, mode="bilinear"))
            features = block(torch.cat(inputs, dim=1))
        return self.out(features).float()


def apply_changes(images: Tensor, changes: Tensor) -> Tensor:
    """Applies a generator's gains and offsets to images (B, 3, H, W), which may be larger than those that it saw."""
    gain, offset = functional.interpolate(changes, images.shape[2:], mode="bilinear").tanh().chunk(2, dim=1)
    return images * (1 + gain) + offset


def _patch_discriminator() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 4, 2, 1),  # It has no norm, which would hide a difference in brightness.
        nn.LeakyReLU(0.2),
        _conv_block(16, 32, 2),
        _conv_block(32, 64, 2),
        nn.Conv2d(64, 1, 3, padding=1),
    )


class Translator(nn.Module):
    """A generator into each domain, and a discriminator for each."""

    def __init__(self) -> None:
        super().__init__()
        generators = nn.ModuleDict({"to_real": Generator(), "to_rendered": Generator()})
        discriminators = nn.ModuleDict({"real": _patch_discriminator(), "rendered": _patch_discriminator()})
        self.add_module(CYCLEGAN_GENERATORS, generators)
        self.add_module(CYCLEGAN_DISCRIMINATORS, discriminators)

    @property
    def generators(self) -> nn.ModuleDict:
        return getattr(self, CYCLEGAN_GENERATORS)

    @property
    def discriminators(self) -> nn.ModuleDict:
        return getattr(self, CYCLEGAN_DISCRIMINATORS)

    def to_real(self, rendered: Tensor, rng: torch.Generator) -> Tensor:
        """Makes renders (B, 3, S, S), from 0 to 1, look like the photos."""
        return self.generators["to_real"](rendered, rng).clamp(0, 1)

    def losses(self, batch: dict[str, Tensor], teacher: Encoder, consistency: float) -> TranslatorLosses:
        rendered, real = to_float(batch["image"]).tensor_split([len(batch["mask"])])
        rng = torch.Generator(real.device).manual_seed(int(batch["seed"]))
        to_real = self.generators["to_real"]
        to_rendered = self.generators["to_rendered"]
        fake_real = to_real(rendered, rng)
        fake_rendered = to_rendered(real, rng)

        adversarial_loss = self._gan_loss("real", fake_real, 1) + self._gan_loss("rendered", fake_rendered, 1)
        adversarial_loss += _DIVERSITY_WEIGHT * _diversity_loss(fake_real, real)
        cycle_loss = _RENDERED_CYCLE_WEIGHT * functional.l1_loss(to_rendered(fake_real, rng), rendered)
        cycle_loss += _REAL_CYCLE_WEIGHT * functional.l1_loss(to_real(fake_rendered, rng), real)
        task_loss = _task_loss(teacher, rendered, fake_real, batch)

        real_loss = self._gan_loss("real", real, 1) + self._gan_loss("real", fake_real.detach(), 0)
        rendered_loss = self._gan_loss("rendered", rendered, 1) + self._gan_loss("rendered", fake_rendered.detach(), 0)
        return TranslatorLosses(
            generators=adversarial_loss + cycle_loss + consistency * task_loss,
            discriminators=real_loss + rendered_loss,
        )

    def _gan_loss(self, domain: str, images: Tensor, target: float) -> Tensor:
        """The least-squares GAN loss of one domain's discriminator. The target is 1 for genuine and 0 for fake."""
        return (self.discriminators[domain](2 * images - 1).float() - target).square().mean()


def _task_loss(teacher: Encoder, rendered: Tensor, translated: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """The teacher's supervised loss: everything must still be where the labels say.

    It sees the translated part on the rendered background, or it would forbid any clutter that it has not learned yet.
    """
    on_part = functional.interpolate(batch["mask"][:, None], rendered.shape[2:], mode="bilinear")
    features = teacher(torch.lerp(rendered, translated.clamp(0, 1), on_part)).decoder.float()
    with torch.autocast(features.device.type, enabled=False):
        return torch.stack(list(task_losses(teacher, features, batch).values())).sum()


def _diversity_loss(fake: Tensor, real: Tensor) -> Tensor:
    """Asks that the translated images differ from each other as much as the photos do."""
    scales = zip(_diversity(fake), _diversity(real), strict=True)
    first, *others = [functional.l1_loss(of_fake, of_real) for of_fake, of_real in scales]
    return sum(others, start=first)


def _diversity(images: Tensor) -> list[Tensor]:
    """Returns (6,) for each scale: how much neighbours in the batch differ, in each channel and channel difference."""
    by_scale = []
    for _ in range(_DIVERSITY_SCALES):
        coarser = functional.avg_pool2d(images, 2)
        detail = images - functional.interpolate(coarser, images.shape[2:])
        detail = torch.cat([detail, detail - detail.roll(1, dims=1)], dim=1)
        by_scale.append((detail - detail.roll(1, dims=0)).abs().mean(dim=(0, 2, 3)))
        images = coarser
    return by_scale


def train_translator(
    path: Path,
    steps: int,
    batches: Callable[[int], dict[str, Tensor]],
    teacher: Encoder,
    consistency: float,
    dtype: torch.dtype,
    seed: int,
) -> Translator:
    """Trains the translator in `path` up to `steps` steps, resuming if the file exists, and returns it frozen.

    Args:
        batches: Gives a step's batch of labelled and unlabelled images, on the teacher's device.
        teacher: A frozen encoder.
        consistency: The weight of the teacher's loss on the translated images.
        dtype: The type in which convolutions run.
    """
    device = next(teacher.parameters()).device
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        translator = Translator().to(device).to(memory_format=torch.channels_last)
    optimizers = [
        torch.optim.Adam(translator.generators.parameters(), _LEARNING_RATE, betas=_ADAM_BETAS),
        torch.optim.Adam(translator.discriminators.parameters(), _LEARNING_RATE, betas=_ADAM_BETAS),
    ]
    first_step = _resume(path, translator, optimizers)
    saved_at = time.monotonic()
    with Progress("Training the translator", max(steps, first_step), first_step) as progress:
        for step in range(first_step, steps):
            batch = batches(step)
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                losses = translator.losses(batch, teacher, consistency)
            # The rate is constant for the first half, and then falls to zero.
            _update(optimizers, losses, _LEARNING_RATE * min(1, 2 * (1 - step / steps)))
            steps_done = step + 1
            progress.update(steps_done)
            if steps_done == steps or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                height, width = batch["image"].shape[1:3]
                _save(path, translator, optimizers, steps_done, (width, height))
                saved_at = time.monotonic()
    return translator.requires_grad_(False)


def _update(optimizers: list[torch.optim.Adam], losses: TranslatorLosses, learning_rate: float) -> None:
    # Both gradients are taken before either step, since the generators' loss passes through the discriminators.
    for optimizer, loss in zip(optimizers, losses, strict=True):
        (group,) = optimizer.param_groups
        group["lr"] = learning_rate
        optimizer.zero_grad()
        loss.backward(inputs=group["params"])
    for optimizer in optimizers:
        optimizer.step()


def _save(
    path: Path, translator: Translator, optimizers: list[torch.optim.Adam], steps_done: int, size: tuple[int, int]
) -> None:
    states = [translator.state_dict(), *(optimizer.state_dict() for optimizer in optimizers)]
    content = {"steps": steps_done, "states": states, "size": list(size)}
    write_checkpoint(path, checkpoint_header("translator") | content, spare=True)


def _resume(path: Path, translator: Translator, optimizers: list[torch.optim.Adam]) -> int:
    """Loads what `_save` wrote, if there is such a file, and returns the number of steps that are done."""
    restore_from_spare(path)
    if not path.exists():
        return 0
    checkpoint = read_checkpoint(path, "translator")
    weights, *optimizer_states = checkpoint["states"]
    translator.load_state_dict(weights)
    for optimizer, state in zip(optimizers, optimizer_states, strict=True):
        optimizer.load_state_dict(state)
    return checkpoint["steps"]
