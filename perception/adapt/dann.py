"""Domain-adversarial training (Ganin and Lempitsky, 2015) on patch features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.adapt.method import Method


def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """The same values, with the gradient multiplied by -strength."""
    return features.detach() - strength * (features - features.detach())


class DANN(Method):
    """A critic learns to tell renders from photos, and its reversed gradient makes them alike.

    Args:
        weight: Scale of the reversed gradient. The critic itself always learns at full rate.
        warm_up: Share of the run over which that scale rises from zero.
        hidden: Width of the critic.
    """

    def __init__(self, weight: float = 0.1, warm_up: float = 0.5, hidden: int = 128) -> None:
        super().__init__(weight, warm_up)
        self.hidden = hidden

    def build(self, channels: int) -> None:
        # Without the norm, the encoder could beat the critic just by scaling its features up.
        self.critic = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, self.hidden), nn.LeakyReLU(0.2), nn.Linear(self.hidden, 1)
        )

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        logits = self.critic(reverse_gradient(torch.cat([rendered, real]), self.strength(progress)))
        on_rendered, on_real = logits.split([len(rendered), len(real)])
        return (functional.softplus(on_rendered).mean() + functional.softplus(-on_real).mean()) / 2
