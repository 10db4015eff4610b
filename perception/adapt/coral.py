"""Deep CORAL (Sun and Saenko, 2016) on patch features."""

import torch
from torch import Tensor

from perception.adapt.method import Method


class CORAL(Method):
    """Gives rendered and real features the same covariance.

    Args:
        weight: The scale of the loss.
        warm_up: The fraction of training over which that scale rises from zero.
    """

    def __init__(self, weight: float = 1.0, warm_up: float = 0.3) -> None:
        super().__init__(weight, warm_up)

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        rendered_covariance = torch.cov(rendered.T)
        real_covariance = torch.cov(real.T)
        # The loss is relative, or the encoder could lower it just by shrinking its features.
        squared_norms = rendered_covariance.square().sum() + real_covariance.square().sum()
        squared_distance = (rendered_covariance - real_covariance).square().sum()
        return self.strength(progress) * squared_distance / squared_norms.clamp(min=1e-12)
