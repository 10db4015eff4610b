"""The optimizer, and the schedule of its learning rate."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

DECAY_FROM = 0.3
"""The fraction of training after which the learning rate falls."""
_WARM_UP_FRACTION = 0.04
_MIN_RATE_FACTOR = 0.01

_ADAM_BETAS = (0.9, 0.99)
_MUON_MOMENTUM = 0.9
_ADAM_UPDATE_RMS = 0.2  # Typical, in units of the learning rate.
_NEWTON_SCHULZ_STEPS = 4
# Each step maps a singular value s to a s + b s^3 + c s^5.
_NEWTON_SCHULZ_A = 3.4445
_NEWTON_SCHULZ_B = -4.775
_NEWTON_SCHULZ_C = 2.0315


def learning_rate_factor(progress: float) -> float:
    """Returns the fraction of the peak rate: a short warm-up, a plateau, and a linear decay to nearly zero."""
    warm_up = progress / _WARM_UP_FRACTION
    decay = (1 - progress) / (1 - DECAY_FROM)
    return max(_MIN_RATE_FACTOR, min(warm_up, 1.0, decay))


def orthogonalise(matrix: Tensor) -> Tensor:
    """Brings a matrix's singular values near 1, by Newton-Schulz steps (Jordan et al., 2024).

    They run on the small Gram matrix, which takes a third of the arithmetic but needs float32.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    gram = matrix @ matrix.T
    bound = gram.norm() + 1e-20  # On the largest squared singular value.
    gram = gram / bound
    product = bound**-0.5  # Of all the factors so far. It is a scalar until the first step.
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.addmm(gram, gram, gram, beta=_NEWTON_SCHULZ_B, alpha=_NEWTON_SCHULZ_C)
        factor.diagonal().add_(_NEWTON_SCHULZ_A)
        product = factor * product if step == 0 else factor @ product
        if step + 1 < _NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return product @ matrix


class MuonAdamW(torch.optim.AdamW):
    """Muon for the parameter groups marked `muon`, and AdamW for the rest. torch's own Muon refuses convolutions."""

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(list(groups), weight_decay=weight_decay, betas=_ADAM_BETAS, fused=True)
        self._step_supports_amp_scaling = False  # Fused AdamW unscales gradients itself, but the Muon step does not.

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if group.get("muon"):
                for weight in group["params"]:
                    self._muon_step(weight, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _muon_step(self, weight: nn.Parameter, learning_rate: float, weight_decay: float) -> None:
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(weight.grad, 1 - _MUON_MOMENTUM)
        nesterov = weight.grad.lerp_(momentum, _MUON_MOMENTUM).permute(0, 2, 3, 1)  # As it lies in memory.
        update = orthogonalise(nesterov.flatten(1))
        # The update gets the size of a typical AdamW update, so that one learning rate serves both.
        scale = _ADAM_UPDATE_RMS * max(update.shape) ** 0.5
        weight.mul_(1 - learning_rate * weight_decay)
        weight.sub_(update.reshape(nesterov.shape).permute(0, 3, 1, 2), alpha=learning_rate * scale)
        weight.grad = None  # AdamW skips weights that have no gradient.
