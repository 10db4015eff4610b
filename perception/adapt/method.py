"""What an adaptation method must offer. A config lists any number of them, and their losses add."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from perception.errors import require

_PATCHES = 256  # Of each domain, given to `forward` in one step.


@dataclass(frozen=True)
class Step:
    """One training step. Its images are the labelled ones, and then the unlabelled real ones."""

    module: Any
    """The Lightning module."""
    batch: dict[str, Tensor]
    progress: float
    generator: torch.Generator

    @property
    def labelled(self) -> int:
        return len(self.batch["mask"])


class Method(nn.Module):
    """One that aligns features needs only `forward`. The other hooks are for those that change the images."""

    uses_photos: ClassVar[bool] = True
    """Such a method rests while the control trains."""
    aligns: ClassVar[bool] = True
    """Whether `loss` is called, on batches that hold unlabelled real images."""
    uses_pairs: ClassVar[bool] = False
    """Whether batches should hold some scenes twice, in two looks."""

    def __init__(self, weight: float, warm_up: float) -> None:
        super().__init__()
        name = type(self).__name__
        require(weight >= 0, f"{name}'s weight is {weight}. It must be at least 0.")
        require(0 <= warm_up <= 1, f"{name}'s warm_up is {warm_up}. It is a share of the run, between 0 and 1.")
        self.weight, self.warm_up = weight, warm_up

    def strength(self, progress: float) -> float:
        """Rises smoothly from 0 to `weight`, since early features are not yet worth aligning."""
        share = min(1.0, progress / self.warm_up) if self.warm_up else 1.0
        return self.weight * share * share * (3 - 2 * share)

    def build(self, channels: int) -> None:
        """Makes any layers, once the length of the features is known."""

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        """The loss, from patch features (N, C) and (M, C). `progress` runs from 0 to 1 over the training."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(rendered, real, progress).")

    def restyle(self, images: Tensor, step: Step) -> Tensor:
        """Changes the images (B, 3, S, S), in 0 to 1, before their colours are augmented."""
        return images

    def perturb(self, images: Tensor, step: Step) -> Tensor:
        """Changes them last, just before the network."""
        return images

    def loss(self, deep: Tensor, step: Step) -> Tensor:
        """From the backbone's features (B, C, h, w) of all the step's images."""
        labelled, rendered = deep[: step.labelled], step.batch["rendered"]
        sides = []
        for images in (labelled[rendered] if rendered.any() else labelled, deep[step.labelled :]):
            patches = images.permute(0, 2, 3, 1).flatten(0, 2)
            sides.append(patches[torch.randperm(len(patches), generator=step.generator, device=deep.device)[:_PATCHES]])
        return self(*sides, step.progress)
