"""How much each recorded step counts in fine-tuning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from perception.errors import require
from perception.policy.recorded_steps import RecordedSteps

_TEMPERATURE = 0.15  # Of an advantage, where a success is worth 1.
_MAX_WEIGHT = 20.0
_RIDGE_WEIGHT = 50.0  # In episodes. A few dozen outcomes allow only a gentle slope.


def cloning_weights(episodes: Sequence[RecordedSteps]) -> Tensor:
    """Behaviour cloning: every step counts alike, unless its episode is known to have failed."""
    weights = torch.cat([torch.full((len(steps.actions),), float(steps.succeeded is not False)) for steps in episodes])
    require(weights.any(), "Every episode failed, so there is nothing to imitate. Record some that succeed.")
    return weights


def advantage_weights(episodes: Sequence[RecordedSteps]) -> Tensor:
    """Advantage-weighted regression (Peng et al., 2019), with an episode's outcome as its return.

    The baseline is the success that the first observation predicts, by ridge regression on the other episodes. So a
    success counts for more where success is rare. Episodes that nobody judged get no weight.
    """
    judged = [steps for steps in episodes if steps.succeeded is not None]
    returns = torch.tensor([float(bool(steps.succeeded)) for steps in judged])
    require(
        0 < returns.sum() < len(returns),
        f"{int(returns.sum())} of the {len(returns)} judged episodes succeeded, and --method awr needs both outcomes. "
        "Record more with `deploy --explore`, or use --method bc.",
    )
    advantages = iter(_leave_one_out_residuals(torch.stack([steps.observations[0] for steps in judged]), returns))
    weights = []
    for steps in episodes:
        weight = 0.0 if steps.succeeded is None else float((next(advantages) / _TEMPERATURE).exp())
        weights.append(torch.full((len(steps.actions),), min(weight, _MAX_WEIGHT)))
    return torch.cat(weights)


def _leave_one_out_residuals(inputs: Tensor, values: Tensor) -> Tensor:
    """Of a ridge regression of values (E,) on inputs (E, D), with a free intercept."""
    standardized = (inputs - inputs.mean(dim=0)) / inputs.std(dim=0).clamp(min=1e-6)
    gram = standardized @ standardized.T
    hat = gram @ torch.linalg.inv(gram + _RIDGE_WEIGHT * torch.eye(len(gram))) + 1 / len(gram)
    return (values - hat @ values) / (1 - hat.diagonal())
