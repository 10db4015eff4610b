"""Domain-adversarial training (Ganin and Lempitsky, 2015) on patch features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.adapt.context import Step
from perception.adapt.method import Method
from perception.errors import require
from perception.formats.migrations import DANN_DISCRIMINATOR


def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """Returns the same values, with their gradient multiplied by -strength."""
    return features.detach() - strength * (features - features.detach())


class DANN(Method):
    """A discriminator learns to tell rendered features from real ones, and its reversed gradient makes them alike.

    Args:
        weight: The scale of the reversed gradient. The discriminator itself always learns at the full rate.
        warm_up: The fraction of training over which that scale rises from zero.
        hidden: The width of the discriminator.
    """

    def __init__(self, weight: float = 0.1, warm_up: float = 0.5, hidden: int = 128) -> None:
        super().__init__(weight, warm_up)
        require(hidden >= 1, f"DANN's hidden is {hidden}. It must be at least 1.")
        self.hidden = hidden
        self._accuracies: list[Tensor] = []

    @property
    def discriminator(self) -> nn.Module:
        """Gives patch features (N, C) logits (N, 1) for being real."""
        return self.get_submodule(DANN_DISCRIMINATOR)

    def build(self, channels: int) -> None:
        self.add_module(DANN_DISCRIMINATOR, self._make_discriminator(channels))

    def build_classes(self, channels: int, num_classes: int) -> None:
        """One discriminator for all classes would be fooled by a real part that looked like rendered background."""
        self.more_discriminators = nn.ModuleList(self._make_discriminator(channels) for _ in range(num_classes - 1))

    def _make_discriminator(self, channels: int) -> nn.Module:
        return nn.Sequential(
            nn.LayerNorm(channels),  # Without it, the encoder could win just by scaling its features up.
            nn.Linear(channels, self.hidden),
            nn.LeakyReLU(0.2),
            nn.Linear(self.hidden, 1),
        )

    def loss(self, features: Tensor, step: Step) -> Tensor:
        """Also logs the discriminator's accuracy, which is 0.5 if it cannot tell the domains apart."""
        loss = super().loss(features, step)
        if self._accuracies:
            step.logger.log_scalar("dann/discriminator_accuracy", torch.stack(self._accuracies).mean())
        self._accuracies.clear()
        return loss

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        return self.class_loss(rendered, real, progress, class_index=0)

    def class_loss(self, rendered: Tensor, real: Tensor, progress: float, class_index: int) -> Tensor:
        discriminator = self.more_discriminators[class_index - 1] if class_index else self.discriminator
        features = reverse_gradient(torch.cat([rendered, real]), self.strength(progress))
        rendered_logits, real_logits = discriminator(features).split([len(rendered), len(real)])
        self._accuracies.append(((rendered_logits < 0).float().mean() + (real_logits >= 0).float().mean()) / 2)
        rendered_loss = functional.softplus(rendered_logits).mean()
        real_loss = functional.softplus(-real_logits).mean()
        return (rendered_loss + real_loss) / 2
