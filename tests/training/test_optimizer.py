"""The optimizer, its schedule and the teacher's average."""

import pytest
import torch

from perception.training.optimizer import learning_rate_factor, orthogonalise
from perception.training.teacher import update_teacher


def test_orthogonalising_evens_out_singular_values():
    matrix = torch.randn(40, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1.3, 16)
    singular_values = torch.linalg.svdvals(orthogonalise(matrix))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25


def test_the_learning_rate_warms_up_holds_and_decays():
    factors = [learning_rate_factor(progress) for progress in (0, 0.02, 0.04, 0.3, 0.65, 1)]
    assert factors == pytest.approx([0.01, 0.5, 1, 1, 0.5, 0.01])


@pytest.mark.parametrize(("steps_done", "fraction_moved"), [(1, 1), (13, 1), (51, 1 / 4), (1001, 1 / 80)])
def test_the_teacher_averages_weights_and_statistics_over_a_growing_horizon(steps_done, fraction_moved):
    teacher = torch.nn.BatchNorm1d(1)
    encoder = torch.nn.BatchNorm1d(1)
    encoder.bias.data.fill_(1)
    encoder.running_mean.fill_(1)
    encoder.num_batches_tracked.fill_(7)
    update_teacher(teacher, encoder, steps_done)
    assert teacher.bias.item() == pytest.approx(fraction_moved)
    assert teacher.running_mean.item() == pytest.approx(fraction_moved)
    assert teacher.num_batches_tracked == 7
