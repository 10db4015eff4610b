"""Dense InfoNCE (van den Oord et al., 2018) between two looks of one scene, and of one photo."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.adapt.method import Method, Step
from perception.errors import require


def info_nce(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Row i of each (N, C) should pick out row i of the other."""
    logits = functional.normalize(first, dim=1) @ functional.normalize(second, dim=1).T / temperature
    own = torch.arange(len(logits), device=logits.device)
    forth, back = (functional.cross_entropy(side, own, reduction="sum") for side in (logits, logits.T))
    return (forth + back) / max(2 * len(own), 1)


class Contrastive(Method):
    """Each patch must recognise itself in another look, which makes the features ignore the look.

    Args:
        weight: Scale of the loss.
        warm_up: Share of the run over which that scale rises from zero.
        temperature: Of the softmax over cosine similarities.
    """

    uses_pairs = True

    def __init__(self, weight: float = 0.2, warm_up: float = 0.3, temperature: float = 0.2) -> None:
        super().__init__(weight, warm_up)
        require(temperature > 0, f"Contrastive's temperature is {temperature}. It must be above 0.")
        self.temperature = temperature

    def build(self, channels: int) -> None:
        self.project = nn.Sequential(nn.Linear(channels, 128), nn.ReLU(), nn.Linear(128, 64))

    def loss(self, deep: Tensor, step: Step) -> Tensor:
        paired, patches = 2 * int(step.batch["pairs"]), deep.permute(0, 2, 3, 1)
        rendered, real = self.project(patches[:paired]), self.project(patches[step.labelled :])
        # Two looks share only the part: each has its own background and occluders.
        on_part = functional.adaptive_avg_pool2d(step.batch["mask"][:paired], (deep.shape[2], deep.shape[3])) > 0.3
        shared = on_part[0::2] & on_part[1::2]
        # Kept apart, since negatives from the other domain would push the domains away from each other.
        losses = (
            info_nce(rendered[0::2][shared], rendered[1::2][shared], self.temperature),
            info_nce(real[0::2].flatten(0, 2), real[1::2].flatten(0, 2), self.temperature),
        )
        return self.strength(step.progress) * (losses[0] + losses[1]) / 2
