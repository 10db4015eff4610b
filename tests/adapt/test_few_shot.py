"""MAML and progressive networks."""

import copy

import pytest
import torch

from perception.adapt import MAML, Progressive
from perception.adapt.maml import Appearance
from perception.data.augment import to_float
from perception.errors import UserError


def test_maml_takes_its_gradient_at_adapted_weights_and_then_restores_the_originals(last_step, encoder):
    originals = copy.deepcopy(encoder.state_dict())
    method = MAML(inner_steps=3, inner_rate=0.001)
    images = method.restyle(to_float(last_step.batch["image"]), last_step)
    encoder.eval()
    adapted_loss = sum(last_step.task_losses(images, last_step.batch).values())
    method.after_backward()
    torch.testing.assert_close(encoder.state_dict(), originals, rtol=0, atol=0)
    assert adapted_loss < sum(last_step.task_losses(images, last_step.batch).values())


def test_an_appearance_colours_all_images_alike_and_gives_each_its_own_background():
    generator = torch.Generator().manual_seed(0)
    appearance = Appearance.sample(generator)._replace(noise=torch.zeros(()))
    masks = torch.zeros(2, 8, 8)
    masks[:, :4] = 1
    first, second = appearance.apply(torch.full((2, 3, 32, 32), 0.5), masks, generator)
    assert torch.allclose(first[:, :12], second[:, :12])
    assert (first[:, :12] - 0.5).abs().max() > 0.02
    assert (first[:, 24:] - second[:, 24:]).abs().mean() > 0.02


def test_a_progressive_network_starts_as_the_frozen_one(last_step, encoder):
    images = to_float(last_step.batch["image"])
    before = encoder(images).decoder
    Progressive(width=4).extend(encoder)
    assert torch.equal(encoder.train()(images).decoder, before)
    trained = {name.split(".")[0] for name, weight in encoder.named_parameters() if weight.requires_grad}
    assert trained == {"column"}


@pytest.mark.parametrize("make", [lambda: MAML(shots=0), lambda: MAML(inner_rate=0), lambda: Progressive(width=0)])
def test_useless_arguments_are_refused(make):
    with pytest.raises(UserError, match=r"at least|above"):
        make()
