"""Adversarial training by projected gradient descent (Madry et al., 2018)."""

import torch
from torch import Tensor

from perception.adapt.context import Step
from perception.adapt.method import Method
from perception.encoder.batch_masks import first_images
from perception.errors import require

_PATH_LENGTH = 1.5  # Radii that all the steps of an attack cover together.


class PGD(Method):
    """Moves the pixels of some labelled images in the direction that raises the supervised loss most.

    Args:
        radius: The largest change of a pixel, where 1 is white.
        warm_up: The fraction of training over which that radius rises from zero.
        steps: Steps of gradient ascent. Each costs nearly a training pass over the attacked images.
        share: The fraction of the labelled images that are attacked.
    """

    uses_photos = False
    aligns = False

    def __init__(self, radius: float = 0.008, warm_up: float = 0.3, steps: int = 2, share: float = 0.25) -> None:
        require(0 <= radius <= 1 and 0 < share <= 1, "PGD's radius and share must lie between 0 and 1.")
        require(steps >= 1, f"PGD's steps is {steps}. It must be at least 1.")
        super().__init__(radius, warm_up)
        self.steps = steps
        self.share = share

    def perturb(self, images: Tensor, step: Step) -> Tensor:
        radius = self.strength(step.progress)
        step_size = _PATH_LENGTH * radius / self.steps
        count = max(1, round(self.share * step.labelled))
        clean = images[:count]
        targets = first_images(step.batch, count)

        noise = torch.rand(clean.shape, generator=step.generator, device=clean.device)
        attacked = (clean + radius * (2 * noise - 1)).clamp(0, 1)
        step.encoder.eval()  # The attack's few images must not reach the batch statistics.
        for _ in range(self.steps):
            attacked.requires_grad_()
            losses = step.task_losses(attacked, targets)
            (gradient,) = torch.autograd.grad(list(losses.values()), attacked)
            moved = attacked.detach() + step_size * gradient.sign()
            attacked = moved.clamp(clean - radius, clean + radius).clamp(0, 1)
        step.encoder.train()
        return torch.cat([attacked, images[count:]]).contiguous(memory_format=torch.channels_last)
