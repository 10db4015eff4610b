"""Multi-kernel maximum mean discrepancy (Long et al., 2015) on patch features."""

from torch import Tensor

from perception.adapt.method import Method
from perception.errors import require
from perception.metrics.distances import BANDWIDTHS, mmd


class MMD(Method):
    """Residuals the distributions of rendered and real features together.

    Args:
        weight: Scale of the loss.
        warm_up: Share of the run over which that scale rises from zero.
        bandwidths: Of the Gaussian kernels, as multiples of the median squared distance.
    """

    def __init__(self, weight: float = 1.0, warm_up: float = 0.3, bandwidths: tuple[float, ...] = BANDWIDTHS) -> None:
        super().__init__(weight, warm_up)
        require(bandwidths and min(bandwidths) > 0, f"MMD's bandwidths are {bandwidths}. Give positive numbers.")
        self.bandwidths = bandwidths

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        return self.strength(progress) * mmd(rendered, real, self.bandwidths)
