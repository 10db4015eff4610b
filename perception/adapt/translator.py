"""A small CycleGAN (Zhu et al., 2017), held to the labels by a trained encoder as in CyCADA (Hoffman et al., 2018)."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.console import Progress
from perception.data.augment import to_float
from perception.encoder.pose import PoseEncoder
from perception.encoder.targets import supervised_losses
from perception.formats.checkpoints import read_checkpoint, restore_from_spare, stamp, write_checkpoint
from perception.training import callbacks

_THERE_AND_BACK, _BACK_AND_THERE = 5.0, 0.5  # A render has less in it than a photo, so only its cycle can close.
_VARIETY = 10.0  # A briefly trained painter would otherwise ignore its noise, and paint one background.
_RATE, _NOISE = 1e-3, 8


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.LeakyReLU(0.2))


class Painter(nn.Module):
    """Gives each pixel a gain and an offset. It starts as the identity, and finds recolouring easier than moving.

    It is fed noise, since nothing else can turn a blank background into varied clutter.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_layer(3, 16, 2), _layer(16, 32, 2), _layer(32, 32, 2)])
        self.up = nn.ModuleList([_layer(32 + _NOISE, 32), _layer(64 + _NOISE, 32), _layer(48 + _NOISE, 16)])
        self.out = nn.Conv2d(16, 6, 3, padding=1)
        for values in self.out.parameters():
            nn.init.zeros_(values)

    def forward(self, images: Tensor, generator: torch.Generator) -> Tensor:
        levels = [2 * images - 1]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        coarser: list[Tensor] = []
        for layer, level in zip(self.up, levels[:0:-1], strict=True):
            noise = torch.randn(len(level), _NOISE, *level.shape[2:], generator=generator, device=level.device)
            enlarged = [functional.interpolate(features, level.shape[2:], mode="bilinear") for features in coarser]
            coarser = [layer(torch.cat([level, noise.to(level), *enlarged], dim=1))]
        changes = functional.interpolate(self.out(coarser[0]).float(), images.shape[2:], mode="bilinear")
        gain, offset = changes.tanh().chunk(2, dim=1)
        return images * (1 + gain) + offset


def _critic() -> nn.Module:
    # The first layer has no norm, which would hide a difference in brightness.
    first = nn.Conv2d(3, 16, 4, 2, 1)
    return nn.Sequential(first, nn.LeakyReLU(0.2), _layer(16, 32, 2), _layer(32, 64, 2), nn.Conv2d(64, 1, 3, padding=1))


def _contrasts(images: Tensor) -> list[Tensor]:
    """How much the images differ from each other, in each channel's detail at each of four scales."""
    contrasts = []
    for _ in range(4):
        coarser = functional.avg_pool2d(images, 2)
        detail = images - functional.interpolate(coarser, images.shape[2:])
        detail = torch.cat([detail, detail - detail.roll(1, dims=1)], dim=1)
        contrasts.append((detail - detail.roll(1, dims=0)).abs().mean(dim=(0, 2, 3)))
        images = coarser
    return contrasts


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.painters = nn.ModuleDict({"to_real": Painter(), "to_rendered": Painter()})
        self.critics = nn.ModuleDict({"real": _critic(), "rendered": _critic()})

    def forward(self, rendered: Tensor, generator: torch.Generator) -> Tensor:
        """(B, 3, S, S) in 0 to 1, made to look like the photos."""
        return self.painters["to_real"](rendered, generator).clamp(0, 1)

    def _verdict(self, domain: str, images: Tensor, wanted: float) -> Tensor:
        return (self.critics[domain](2 * images - 1).float() - wanted).square().mean()

    def losses(self, batch: dict[str, Tensor], teacher: PoseEncoder, consistency: float) -> tuple[Tensor, Tensor]:
        """The painters' loss and the critics'."""
        rendered, real = to_float(batch["image"]).tensor_split([len(batch["mask"])])
        generator = torch.Generator(real.device).manual_seed(int(batch["seed"]))
        to_real, to_rendered = (partial(painter, generator=generator) for painter in self.painters.values())
        as_real, as_rendered = to_real(rendered), to_rendered(real)
        fooling = self._verdict("real", as_real, 1) + self._verdict("rendered", as_rendered, 1)
        fooling += _VARIETY * sum(
            functional.l1_loss(made, seen) for made, seen in zip(_contrasts(as_real), _contrasts(real), strict=True)
        )
        cycle = _THERE_AND_BACK * functional.l1_loss(to_rendered(as_real), rendered)
        cycle += _BACK_AND_THERE * functional.l1_loss(to_real(as_rendered), real)
        # The mask, the centre and the surface must still be where the labels say. The teacher is shown the new
        # part on the old background, or it would forbid whatever clutter it has not learnt yet.
        near = functional.interpolate(batch["mask"][:, None], rendered.shape[2:], mode="bilinear")
        cells = teacher(torch.lerp(rendered, as_real.clamp(0, 1), near)).decoder.float()
        with torch.autocast(cells.device.type, enabled=False):
            truth = torch.stack(list(supervised_losses(teacher, cells, batch).values())).sum()
        judging = self._verdict("real", real, 1) + self._verdict("real", as_real.detach(), 0)
        judging += self._verdict("rendered", rendered, 1) + self._verdict("rendered", as_rendered.detach(), 0)
        return fooling + cycle + consistency * truth, judging


def train_translator(
    path: Path,
    steps: int,
    batches: Callable[[int], dict[str, Tensor]],
    teacher: PoseEncoder,
    consistency: float,
    dtype: torch.dtype,
    seed: int,
) -> Translator:
    """Brings the translator in `path` to `steps` steps. `teacher` is frozen, and `batches` gives a step's batch."""
    device = teacher.points.device
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        translator = Translator().to(device).to(memory_format=torch.channels_last)
    sides = translator.painters, translator.critics
    optimizers = [torch.optim.Adam(side.parameters(), _RATE, betas=(0.5, 0.99)) for side in sides]
    done, saved_at = 0, time.monotonic()
    restore_from_spare(path)
    if path.exists():
        stored = read_checkpoint(path, "translator")
        done = stored["steps"]
        for target, state in zip([translator, *optimizers], stored["states"], strict=True):
            target.load_state_dict(state)  # type: ignore[attr-defined]
    with Progress("Training the translator", max(steps, done), done) as progress:
        for number in range(done, steps):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                losses = translator.losses(batches(number), teacher, consistency)
            for loss, side, optimizer in zip(losses, sides, optimizers, strict=True):
                optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - number / steps))
                optimizer.zero_grad()
                loss.backward(inputs=list(side.parameters()))
            for optimizer in optimizers:
                optimizer.step()
            progress.update(number + 1)
            if number + 1 == steps or time.monotonic() - saved_at > callbacks.SECONDS_BETWEEN_SAVES:
                states = [translator.state_dict(), *(optimizer.state_dict() for optimizer in optimizers)]
                write_checkpoint(path, stamp("translator") | {"steps": number + 1, "states": states}, spare=True)
                saved_at = time.monotonic()
    return translator.requires_grad_(False)
