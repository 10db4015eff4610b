"""The optimizer and its schedule."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WARM_UP, DECAY_FROM = 0.04, 0.3
_MOMENTUM, _NEWTON_STEPS = 0.9, 4


def rate_factor(progress: float) -> float:
    """A short rise, a plateau, and a straight fall to nearly zero."""
    return max(0.01, min(progress / _WARM_UP, 1.0, (1 - progress) / (1 - DECAY_FROM)))


def orthogonalise(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1, by Newton-Schulz steps (Jordan et al., 2024).

    They run on the small Gram matrix, which takes a third of the arithmetic but needs float32.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    gram = matrix @ matrix.T
    bound = gram.norm() + 1e-20  # On the largest squared singular value.
    gram, total = gram / bound, bound**-0.5
    for step in range(_NEWTON_STEPS):
        factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal().add_(3.4445)
        total = factor @ total if step else factor * total
        if step + 1 < _NEWTON_STEPS:
            gram = factor @ gram @ factor
    return total @ matrix


class MuonAdamW(torch.optim.AdamW):
    """Muon for the groups marked `muon`, and AdamW for the rest. torch's own Muon refuses convolutions."""

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(list(groups), weight_decay=weight_decay, betas=(0.9, 0.99), fused=True)
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                self._muon_step(weight, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _muon_step(self, weight: nn.Parameter, rate: float, decay: float) -> None:
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        ahead = weight.grad.lerp_(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).permute(0, 2, 3, 1)
        update = orthogonalise(ahead.flatten(1))
        # Scaled to the size of a typical AdamW update, so that one learning rate serves both.
        scale = 0.2 * max(update.shape) ** 0.5
        weight.mul_(1 - rate * decay).sub_(update.reshape(ahead.shape).permute(0, 3, 1, 2), alpha=rate * scale)
        weight.grad = None  # AdamW passes over weights without one.
