"""The methods that align features, and PGD."""

import copy

import numpy as np
import pytest
import torch

from perception.adapt import CORAL, DANN, MMD, PGD
from perception.adapt.contrastive import info_nce
from perception.adapt.dann import reverse_gradient
from perception.data.augment import to_float


def test_gradient_reversal_keeps_values_and_flips_gradients():
    features = torch.tensor([1.0, -2.0], requires_grad=True)
    output = reverse_gradient(features, 0.25)
    (output * torch.tensor([3.0, 4.0])).sum().backward()
    assert output.tolist() == [1, -2]
    assert features.grad.tolist() == [-0.75, -1]


def test_strength_warms_up():
    method = DANN(weight=2, warm_up=0.5)
    assert [method.strength(progress) for progress in (0, 0.25, 0.5, 1)] == [0, 1, 2, 2]


def test_the_discriminator_is_stored_under_its_released_name():
    method = DANN()
    method.build(8)
    assert list(method.state_dict()) == [f"critic.{name}" for name in method.discriminator.state_dict()]


@pytest.mark.parametrize("method", [DANN(weight=1), MMD()], ids=["dann", "mmd"])
def test_each_method_aligns_two_distributions(method):
    torch.manual_seed(0)
    method.build(8)
    shift = torch.nn.Parameter(torch.tensor([3.0, -3, 0, 0, 0, 0, 0, 0]))
    groups = [{"params": [shift], "lr": 0.02}, {"params": list(method.parameters()), "lr": 0.005}]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.99))
    for _ in range(400):
        optimizer.zero_grad()
        method(torch.randn(64, 8), torch.randn(64, 8) + shift, 1.0).backward()
        optimizer.step()
    assert shift.std() < 0.4  # From 1.6. DANN's norm hides a shift of all channels alike.


@pytest.mark.parametrize("scale", [1, 10])
def test_coral_matches_a_hand_worked_value_at_any_scale(scale):
    rendered = torch.tensor([[1.0, 0], [-1, 0]])  # Its covariance is [[2, 0], [0, 0]].
    real = torch.tensor([[1.0, 1], [-1, -1]])  # Its covariance is [[2, 2], [2, 2]].
    assert CORAL()(scale * rendered, scale * real + 5, 1.0).item() == pytest.approx(12 / 20)


def test_info_nce_matches_a_hand_worked_value():
    assert info_nce(torch.eye(2), 3 * torch.eye(2), 0.5).item() == pytest.approx(np.log(1 + np.exp(-2)))
    assert info_nce(torch.eye(2), torch.eye(2).flip(0), 0.5).item() == pytest.approx(np.log(1 + np.exp(2)))
    assert info_nce(torch.zeros(0, 2), torch.zeros(0, 2), 0.5).item() == 0


def test_pgd_raises_the_loss_within_its_radius_and_leaves_the_batch_statistics(last_step):
    encoder = last_step.encoder.train()
    state_before = copy.deepcopy(encoder.state_dict())
    images = to_float(last_step.batch["image"])
    attacked = PGD(radius=0.02, share=0.5).perturb(images, last_step)

    largest_changes = (attacked - images).abs().amax(dim=(1, 2, 3))
    assert largest_changes.tolist() == pytest.approx([0.02] * 6 + [0] * 6, abs=1e-6)
    assert encoder.training
    torch.testing.assert_close(encoder.state_dict(), state_before)
    encoder.eval()
    clean_loss = sum(last_step.task_losses(images, last_step.batch).values())
    attacked_loss = sum(last_step.task_losses(attacked, last_step.batch).values())
    assert attacked_loss > 1.1 * clean_loss
