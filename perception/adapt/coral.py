"""Deep CORAL (Sun and Saenko, 2016) on patch features."""

import torch
from torch import Tensor

from perception.adapt.method import Method


class CORAL(Method):
    """Gives rendered and real features the same covariance.

    Args:
        weight: Scale of the loss.
        warm_up: Share of the run over which that scale rises from zero.
    """

    def __init__(self, weight: float = 1.0, warm_up: float = 0.3) -> None:
        super().__init__(weight, warm_up)

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        first, second = torch.cov(rendered.T), torch.cov(real.T)
        # Relative, or the encoder could lower the loss just by shrinking its features.
        size = first.square().sum() + second.square().sum()
        return self.strength(progress) * (first - second).square().sum() / size.clamp(min=1e-12)
