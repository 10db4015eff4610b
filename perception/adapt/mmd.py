"""Multi-kernel maximum mean discrepancy (Long et al., 2015) on patch features."""

from torch import Tensor

from perception.adapt.method import Method
from perception.errors import require
from perception.metrics.distances import BANDWIDTHS, mmd


class MMD(Method):
    """Minimizes the maximum mean discrepancy between rendered and real features.

    Args:
        weight: The scale of the loss.
        warm_up: The fraction of training over which that scale rises from zero.
        bandwidths: The bandwidths of the Gaussian kernels, as multiples of the median squared distance.
    """

    def __init__(self, weight: float = 1.0, warm_up: float = 0.3, bandwidths: tuple[float, ...] = BANDWIDTHS) -> None:
        super().__init__(weight, warm_up)
        require(min(bandwidths, default=0) > 0, f"MMD's bandwidths are {bandwidths}. Give positive numbers.")
        self.bandwidths = bandwidths

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        return self.strength(progress) * mmd(rendered, real, self.bandwidths)
