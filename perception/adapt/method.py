"""The base class of adaptation methods. A config lists any number of them, and their losses add."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.adapt.context import FramePhaseContext, PhaseContext, Step
from perception.data.config import DataConfig
from perception.data.hooks import BatchHook, FrameHook
from perception.encoder.batch_masks import true_indices
from perception.encoder.loading import Encoder
from perception.errors import require
from perception.formats.visuomotor_spec import VisuomotorSpec

_PATCHES_PER_DOMAIN = 256  # The most that `forward` is given in one step.
_PATCHES_PER_CLASS = 64


class Method(nn.Module):
    """An adaptation method. One that aligns features needs only `forward`, and `build` if it has layers.

    The other hooks, in the order in which they act: `batch_hook` or `frame_hook` changes what goes into the batches,
    `restyle` and `perturb` change a step's images, and `loss` sees the features of all of them.

    Args:
        weight: The scale of the loss.
        warm_up: The fraction of training over which that scale rises from zero.
    """

    uses_photos: ClassVar[bool] = True
    """Whether it needs real images. If so, it is disabled during the source-only warm-up."""
    aligns: ClassVar[bool] = True
    """Whether `loss` is called. If so, batches hold unlabelled real images."""
    uses_pairs: ClassVar[bool] = False
    """Whether batches should hold some scenes twice, in two appearances."""

    def __init__(self, weight: float, warm_up: float) -> None:
        super().__init__()
        name = type(self).__name__
        require(weight >= 0, f"{name}'s weight is {weight}. It must be at least 0.")
        require(0 <= warm_up <= 1, f"{name}'s warm_up is {warm_up}. It is a fraction of training, between 0 and 1.")
        self.weight = weight
        self.warm_up = warm_up

    def strength(self, progress: float) -> float:
        """Rises smoothly from 0 to `weight` during the warm-up, since early features are not yet worth aligning."""
        ramp = min(1.0, progress / self.warm_up) if self.warm_up else 1.0
        return self.weight * ramp * ramp * (3 - 2 * ramp)

    def extend(self, encoder: Encoder) -> None:
        """Changes the encoder's architecture before a training starts or resumes."""

    def check_data(self, data: DataConfig, spec: VisuomotorSpec | None) -> None:
        """Raises a UserError before training if it cannot work on that data. A pose encoder has no `spec`."""

    def build(self, channels: int) -> None:
        """Makes any layers, once the number of feature channels is known."""

    def build_classes(self, channels: int, num_classes: int) -> None:
        """Makes any layers that each class of patches needs for itself. Only a visuomotor encoder has classes."""

    def class_loss(self, rendered: Tensor, real: Tensor, progress: float, class_index: int) -> Tensor:
        """As `forward`, for the patches of one class."""
        return self(rendered, real, progress)

    def forward(self, rendered: Tensor, real: Tensor, progress: float) -> Tensor:
        """Returns the loss, from patch features (N, C) and (M, C). `progress` runs from 0 to 1 over the training."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(rendered, real, progress).")

    def batch_hook(self, phase: PhaseContext) -> BatchHook | None:
        """Returns what it contributes to the batches of one phase, which lasts until the next pseudo-labelling."""
        return None

    def frame_hook(self, phase: FramePhaseContext) -> FrameHook | None:
        """The same for a visuomotor encoder, whose batches hold whole frames."""
        return None

    def calibrated_spec(self, spec: VisuomotorSpec) -> VisuomotorSpec:
        """Returns what best.ckpt stores as a visuomotor encoder's spec, with any camera pose that the method found."""
        return spec

    def restyle(self, images: Tensor, step: Step) -> Tensor:
        """Changes the images (B, 3, S, S), from 0 to 1, before their colours are augmented."""
        return images

    def perturb(self, images: Tensor, step: Step) -> Tensor:
        """Changes the network's input (B, C, S, S), after all augmentation."""
        return images

    def loss(self, features: Tensor, step: Step) -> Tensor:
        """Returns the loss, from the backbone's features (B, C, h, w) of all the step's images.

        By default it calls `forward` with a random sample of each domain's patches. If the step has classes, it does so
        for each class, and returns the mean.
        """
        if step.class_weights is not None:
            return self._class_conditional_loss(features, step.class_weights, step)
        source = features[: step.labelled]
        rendered_indices = true_indices(step.batch, "rendered")
        if len(rendered_indices):
            source = source[rendered_indices]
        target = features[step.labelled :]
        rendered_patches = _sample_patches(source, step.generator)
        real_patches = _sample_patches(target, step.generator)
        return self(rendered_patches, real_patches, step.progress)

    def after_backward(self) -> None:
        """Is called when the step's gradients are there, and the weights are not yet updated."""

    def _class_conditional_loss(self, features: Tensor, class_weights: Tensor, step: Step) -> Tensor:
        patches = features.permute(0, 2, 3, 1).flatten(0, 2)
        is_real = torch.arange(len(features), device=features.device) >= step.labelled
        is_rendered = functional.pad(step.batch["rendered"], (0, len(features) - step.labelled))
        losses = []
        present_count = patches.new_zeros(())
        for class_index, weights in enumerate(class_weights.unbind(dim=1)):
            rendered_weights = (weights * is_rendered[:, None, None]).flatten()
            real_weights = (weights * is_real[:, None, None]).flatten()
            # A class that either domain lacks gets no weight. To branch on that, a GPU would have to wait.
            is_present = rendered_weights.any() & real_weights.any()
            rendered = torch.multinomial(
                rendered_weights + ~is_present, _PATCHES_PER_CLASS, True, generator=step.generator
            )
            real = torch.multinomial(real_weights + ~is_present, _PATCHES_PER_CLASS, True, generator=step.generator)
            losses.append(is_present * self.class_loss(patches[rendered], patches[real], step.progress, class_index))
            present_count = present_count + is_present
        return torch.stack(losses).sum() / present_count.clamp(min=1)


def _sample_patches(features: Tensor, generator: torch.Generator) -> Tensor:
    """Returns (N, C) at random positions of feature maps (B, C, h, w)."""
    patches = features.permute(0, 2, 3, 1).flatten(0, 2)
    order = torch.randperm(len(patches), generator=generator, device=features.device)
    return patches[order[:_PATCHES_PER_DOMAIN]]
