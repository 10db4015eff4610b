"""The teacher: an exponential moving average of the encoder's weights and batch statistics."""

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

_HORIZON_FRACTION = 0.08  # Of the steps so far, over which the teacher averages.


@torch.no_grad()
def update_teacher(teacher: nn.Module, encoder: nn.Module, steps_done: int) -> None:
    """Moves the teacher towards the encoder. Its horizon grows with training, so it soon forgets the first weights."""
    averages = []
    latest_values = []
    teacher_tensors = [*teacher.parameters(), *teacher.buffers()]
    encoder_tensors = [*encoder.parameters(), *encoder.buffers()]
    for average, latest in zip(teacher_tensors, encoder_tensors, strict=True):
        if latest.is_floating_point():
            averages.append(average)
            latest_values.append(latest)
        else:  # Batch norm's count of batches.
            average.copy_(latest)

    horizon = max(1, _HORIZON_FRACTION * (steps_done - 1))
    # AveragedModel, which Lightning's WeightAveraging also uses, would store the weights under other keys.
    update_averages = get_ema_multi_avg_fn(decay=1 - 1 / horizon)
    update_averages(averages, latest_values, steps_done)
