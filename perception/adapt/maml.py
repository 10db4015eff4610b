"""First-order model-agnostic meta-learning (Finn et al., 2017), in which each task is one simulated appearance."""

from typing import NamedTuple, Self

import torch
from kornia.filters import gaussian_blur2d
from torch import Tensor
from torch.nn import functional

from perception.adapt.context import Step
from perception.adapt.method import Method
from perception.data.augment import to_float
from perception.errors import require

_COLOUR_MIXING = 0.15  # The standard deviation of the colour matrix's entries.
_MAX_FACTOR = 1.8  # Of the exposure and of the gamma, up or down.
_MAX_BLUR = 1.2  # Pixels.
_BLUR_KERNEL_SIDE = 5
_MAX_NOISE = 0.04
_BACKGROUND_CELLS = (2, 4, 8, 16)  # Across the image, in each layer of its texture.
_MAX_BACKGROUND_CONTRAST = 0.25
_MAX_GRADIENT_NORM = 10.0


class Appearance(NamedTuple):
    """A camera and its surroundings."""

    colour_matrix: Tensor
    """(3, 3) with the exposure."""
    gamma: Tensor
    blur: Tensor
    noise: Tensor
    background_colour: Tensor
    """(3,)"""
    background_contrasts: Tensor
    """(layers,)"""

    @classmethod
    def sample(cls, generator: torch.Generator) -> Self:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, device=generator.device)

        mixing = _COLOUR_MIXING * torch.randn(3, 3, generator=generator, device=generator.device)
        exposure = _MAX_FACTOR ** (2 * uniform() - 1)
        return cls(
            colour_matrix=exposure * (torch.eye(3, device=generator.device) + mixing),
            gamma=_MAX_FACTOR ** (2 * uniform() - 1),
            blur=_MAX_BLUR * uniform().clamp(min=0.1),
            noise=_MAX_NOISE * uniform(),
            background_colour=torch.lerp(uniform(1), uniform(3), 0.3),
            background_contrasts=_MAX_BACKGROUND_CONTRAST * uniform(len(_BACKGROUND_CELLS)),
        )

    def apply(self, images: Tensor, masks: Tensor, generator: torch.Generator) -> Tensor:
        """Changes images (B, 3, H, W) from 0 to 1. Outside the masks (B, h, w), each gets a texture of its own."""
        size = images.shape[2:]
        background = self.background_colour[:, None, None]
        for cells, contrast in zip(_BACKGROUND_CELLS, self.background_contrasts, strict=True):
            layer = torch.randn(len(images), 4, cells, cells, generator=generator, device=images.device)
            mostly_grey = layer[:, :1] + 0.3 * layer[:, 1:]
            background = background + contrast * functional.interpolate(mostly_grey, size, mode="bilinear")
        alpha = (2 * functional.interpolate(masks[:, None], size, mode="bilinear")).clamp(max=1)
        images = torch.lerp(background.clamp(0, 1), images, alpha)
        images = torch.einsum("ij,bjhw->bihw", self.colour_matrix, images).clamp(1e-3, 1) ** self.gamma
        images = gaussian_blur2d(images, _BLUR_KERNEL_SIDE, self.blur.expand(1, 2))
        noise = torch.randn(images.shape, generator=generator, device=images.device)
        return (images + self.noise * noise).clamp(0, 1)


class MAML(Method):
    """Trains weights from which a few labelled images of a new appearance teach most. Fine-tune the result on those.

    Each step draws an appearance and adapts the encoder to a few renders in it. The batch's gradient at the adapted
    weights, in the same appearance, then updates the original ones.

    Args:
        shots: The images that it adapts to.
        inner_steps: Of gradient descent on them. With 0, it only randomizes the appearance.
        inner_rate: Their learning rate.
    """

    uses_photos = False
    aligns = False

    def __init__(self, shots: int = 5, inner_steps: int = 1, inner_rate: float = 0.01) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        require(shots >= 1 and inner_steps >= 0, "MAML needs at least 1 shot, and inner_steps of 0 or more.")
        require(inner_rate > 0, f"MAML's inner_rate is {inner_rate}. It must be above 0.")
        self.shots = shots
        self.inner_steps = inner_steps
        self.inner_rate = inner_rate
        self._originals: list[tuple[Tensor, Tensor]] = []

    def restyle(self, images: Tensor, step: Step) -> Tensor:
        appearance = Appearance.sample(step.generator)
        if self.inner_steps:
            arrays = step.run.batches(self.shots, 0)(step.number)
            support = {
                name: torch.as_tensor(array, device=images.device) for name, array in arrays.items() if array.ndim
            }
            self._adapt(appearance.apply(to_float(support["image"]), support["mask"], step.generator), support, step)
        restyled = appearance.apply(images[: step.labelled], step.batch["mask"], step.generator)
        return torch.cat([restyled, images[step.labelled :]])

    def _adapt(self, images: Tensor, targets: dict[str, Tensor], step: Step) -> None:
        weights = [weight for weight in step.encoder.parameters() if weight.requires_grad]
        self._originals = [(weight, weight.detach().clone()) for weight in weights]
        step.encoder.eval()  # So few images must not reach the batch statistics.
        for _ in range(self.inner_steps):
            losses = list(step.task_losses(images, targets).values())
            gradients = torch.autograd.grad(losses, weights, materialize_grads=True)
            rate = self.inner_rate * (_MAX_GRADIENT_NORM / torch.nn.utils.get_total_norm(gradients)).clamp(max=1)
            with torch.no_grad():
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.sub_(rate * gradient)
        step.encoder.train()

    @torch.no_grad()
    def after_backward(self) -> None:
        for weight, original in self._originals:
            weight.copy_(original)
        self._originals = []
