"""Dense InfoNCE (van den Oord et al., 2018) between two appearances of a scene, and two augmentations of a photo."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.adapt.context import Step
from perception.adapt.method import Method
from perception.errors import require

_HIDDEN_CHANNELS = 128
_EMBEDDING_CHANNELS = 64
_MIN_PART_COVERAGE = 0.3  # Of a patch that counts as showing the part.


def info_nce(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Returns the symmetric InfoNCE loss of two sets of embeddings (N, C), whose rows i are a positive pair."""
    logits = functional.normalize(first, dim=1) @ functional.normalize(second, dim=1).T / temperature
    positives = torch.arange(len(logits), device=logits.device)
    first_to_second = functional.cross_entropy(logits, positives, reduction="sum")
    second_to_first = functional.cross_entropy(logits.T, positives, reduction="sum")
    return (first_to_second + second_to_first) / max(2 * len(positives), 1)


class Contrastive(Method):
    """Each patch must match itself in another appearance, which makes the features invariant to appearance.

    Args:
        weight: The scale of the loss.
        warm_up: The fraction of training over which that scale rises from zero.
        temperature: The temperature of the softmax over cosine similarities.
    """

    uses_pairs = True

    def __init__(self, weight: float = 0.2, warm_up: float = 0.3, temperature: float = 0.2) -> None:
        super().__init__(weight, warm_up)
        require(temperature > 0, f"Contrastive's temperature is {temperature}. It must be above 0.")
        self.temperature = temperature

    def build(self, channels: int) -> None:
        self.project = nn.Sequential(
            nn.Linear(channels, _HIDDEN_CHANNELS), nn.ReLU(), nn.Linear(_HIDDEN_CHANNELS, _EMBEDDING_CHANNELS)
        )

    def loss(self, features: Tensor, step: Step) -> Tensor:
        # The two images of a pair are neighbours, both at the start of the batch and among the unlabelled images.
        num_paired = 2 * int(step.batch["pairs"])
        patches = features.permute(0, 2, 3, 1)
        rendered = self.project(patches[:num_paired])
        real = self.project(patches[step.labelled :])

        # Two appearances have only the part in common: each has its own background and occluders.
        height, width = features.shape[2:]
        coverage = functional.adaptive_avg_pool2d(step.batch["mask"][:num_paired], (height, width))
        on_part = coverage > _MIN_PART_COVERAGE
        in_both = on_part[0::2] & on_part[1::2]

        # Each domain has its own loss, since negatives from the other would push the domains apart.
        rendered_loss = info_nce(rendered[0::2][in_both], rendered[1::2][in_both], self.temperature)
        real_loss = info_nce(real[0::2].flatten(0, 2), real[1::2].flatten(0, 2), self.temperature)
        return self.strength(step.progress) * (rendered_loss + real_loss) / 2
