"""Adversarial training by projected gradient descent (Madry et al., 2018)."""

import torch
from torch import Tensor

from perception.adapt.method import Method, Step
from perception.encoder.targets import TARGETS, supervised_losses
from perception.errors import require


class PGD(Method):
    """Nudges the pixels of some labelled images in the direction that misleads the network most.

    Args:
        radius: Largest change of a pixel, where 1 is white.
        warm_up: Share of the run over which that radius rises from zero.
        steps: Of gradient ascent. Each costs nearly a training pass over the attacked images.
        share: Of the labelled images that are attacked.
    """

    uses_photos = aligns = False

    def __init__(self, radius: float = 0.008, warm_up: float = 0.3, steps: int = 2, share: float = 0.25) -> None:
        require(0 <= radius <= 1 and 0 < share <= 1, "PGD's radius and share must lie between 0 and 1.")
        require(steps >= 1, f"PGD's steps is {steps}. It must be at least 1.")
        super().__init__(radius, warm_up)
        self.steps, self.share = steps, share

    def perturb(self, images: Tensor, step: Step) -> Tensor:
        module, radius = step.module, self.strength(step.progress)
        count = max(1, round(self.share * step.labelled))
        clean, targets = images[:count], {name: step.batch[name][:count] for name in TARGETS}
        noise = torch.rand(clean.shape, generator=step.generator, device=clean.device)
        attacked = (clean + radius * (2 * noise - 1)).clamp(0, 1)
        module.encoder.eval()  # The attack's few images must not reach the batch statistics.
        for _ in range(self.steps):
            attacked.requires_grad_()
            losses = supervised_losses(module.encoder, module(attacked).decoder, targets)
            (slope,) = torch.autograd.grad(list(losses.values()), attacked)
            moved = attacked.detach() + 1.5 * radius / self.steps * slope.sign()
            attacked = moved.clamp(clean - radius, clean + radius).clamp(0, 1)
        module.encoder.train()
        return torch.cat([attacked, images[count:]]).contiguous(memory_format=torch.channels_last)
