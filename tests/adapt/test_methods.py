import copy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from perception.adapt import CORAL, DANN, MMD, PGD, CycleGAN
from perception.adapt.contrastive import info_nce
from perception.adapt.cyclegan import movement
from perception.adapt.dann import reverse_gradient
from perception.adapt.method import Step
from perception.adapt.translator import train_translator
from perception.data.augment import to_float
from perception.data.samples import plain_sample
from perception.encoder.pose import NetworkConfig, PoseEncoder
from perception.encoder.targets import supervised_losses
from perception.formats.checkpoints import read_checkpoint
from perception.formats.dataset import Dataset
from perception.runtime.pose.maps import InputSpec
from perception.training.module import EncoderModule
from perception.training.optimizer import orthogonalise


def test_gradient_reversal_keeps_values_and_flips_gradients():
    features = torch.tensor([1.0, -2.0], requires_grad=True)
    out = reverse_gradient(features, 0.25)
    (out * torch.tensor([3.0, 4.0])).sum().backward()
    assert out.tolist() == [1, -2]
    assert features.grad.tolist() == [-0.75, -1]


def test_strength_warms_up():
    assert [DANN(weight=2, warm_up=0.5).strength(at) for at in (0, 0.25, 0.5, 1)] == [0, 1, 2, 2]


@pytest.mark.parametrize("method", [DANN(weight=1), MMD()], ids=["dann", "mmd"])
def test_each_method_pulls_two_clouds_together(method):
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


def test_orthogonalising_evens_out_singular_values():
    matrix = torch.randn(40, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1.3, 16)
    values = torch.linalg.svdvals(orthogonalise(matrix))
    assert values.min() > 0.6
    assert values.max() < 1.25


def test_coral_matches_a_hand_worked_value_at_any_scale():
    first, second = torch.tensor([[1.0, 0], [-1, 0]]), torch.tensor([[1.0, 1], [-1, -1]])
    # The covariances are [[2, 0], [0, 0]] and [[2, 2], [2, 2]].
    assert [CORAL()(scale * first, scale * second + 5, 1.0).item() for scale in (1, 10)] == pytest.approx([12 / 20] * 2)


def test_info_nce_matches_a_hand_worked_value():
    assert info_nce(torch.eye(2), 3 * torch.eye(2), 0.5).item() == pytest.approx(np.log(1 + np.exp(-2)))
    assert info_nce(torch.eye(2), torch.eye(2).flip(0), 0.5).item() == pytest.approx(np.log(1 + np.exp(2)))
    assert info_nce(torch.zeros(0, 2), torch.zeros(0, 2), 0.5).item() == 0


def test_pgd_raises_the_loss_within_its_radius_and_leaves_the_statistics(run):
    module, dataset = EncoderModule(bfloat16=False), Dataset(run / "synthetic")
    module.encoder = PoseEncoder.rebuild(read_checkpoint(run / "encoder/last.ckpt")).train()
    batch = default_collate([plain_sample(dataset[index], dataset.parts) for index in range(8)])
    images, before = to_float(batch["image"]), copy.deepcopy(module.encoder.state_dict())
    attacked = PGD(radius=0.02, share=0.5).perturb(images, Step(module, batch, 1.0, torch.Generator().manual_seed(0)))
    assert (attacked - images).abs().amax(dim=(1, 2, 3)).tolist() == pytest.approx([0.02] * 4 + [0] * 4, abs=1e-6)
    assert module.encoder.training
    torch.testing.assert_close(module.encoder.state_dict(), before)
    clean, misled = (
        sum(supervised_losses(module.encoder.eval(), module(it).decoder, batch).values()) for it in (images, attacked)
    )
    assert misled > 1.1 * clean


def test_movement_sees_shifts_and_growth_but_not_recolouring(run, rng):
    dataset, found = Dataset(run / "synthetic"), []
    for frame in (dataset[index] for index in range(30)):
        if frame.instances and (mask := frame.instances[0].visible).sum() > 600:
            image, pixels = frame.rgb / np.float32(255), np.argwhere(mask)[:, ::-1]
            warps = np.array([[1, 0, 1.5], [0, 1, 0]]), cv2.getRotationMatrix2D(pixels.mean(axis=0).tolist(), 0, 1.12)
            changed = [cv2.warpAffine(image, warp, (64, 64), borderMode=cv2.BORDER_REFLECT) for warp in warps]
            changed += [0.2 + 0.5 * image[..., ::-1] ** 1.4, rng.random(image.shape, np.float32)]
            found.append([movement(image, after, mask) for after in changed])
    shifted, grown, recoloured, lost = np.median(found, axis=0)
    assert shifted == pytest.approx(1.5, abs=0.2)
    assert grown > 1
    assert recoloured < 0.3
    assert lost == np.inf


def test_cyclegan_drops_translations_that_move_the_part(run):
    dataset = Dataset(run / "synthetic")
    batch = default_collate([plain_sample(dataset[index], dataset.parts) for index in range(12)])
    images, logged = to_float(batch["image"]), {}
    module = SimpleNamespace(log=logged.__setitem__, logger=None, trainer=SimpleNamespace(max_steps=1), global_step=0)
    step = Step(module, batch | {"rendered": torch.ones(12, dtype=bool)}, 1.0, torch.Generator().manual_seed(0))
    method = CycleGAN(share=1)
    method._trained = [lambda rendered, _: 0.8 * rendered]
    assert torch.allclose(method.restyle(images, step), 0.8 * images)
    method._trained = [lambda rendered, _: rendered.roll(3, dims=3)]
    present = batch["mask"].amax(dim=(1, 2)) > 0.9
    assert torch.equal(method.restyle(images, step)[present], images[present])
    assert logged["cyclegan/dropped_share"] > 0.7


def test_the_translator_learns_a_tint_and_resumes(dataset, rng, tmp_path):
    teacher = PoseEncoder(NetworkConfig(pretrained=False, points=16), dataset.parts, InputSpec(48, 0.9, 9), rng).eval()
    batch = default_collate([plain_sample(dataset[index], dataset.parts) for index in range(4)])
    rendered, asked = batch["image"], []
    batch["image"] = torch.cat([rendered, (rendered * torch.tensor([1, 0.7, 0.3])).byte()])
    batch["seed"] = torch.tensor(0)

    def train():
        return train_translator(
            tmp_path / "t.ckpt", 80, lambda number: asked.append(number) or batch, teacher, 0.1, torch.float32, 0
        )

    translated = train()(to_float(rendered), torch.Generator().manual_seed(0))
    red, _, blue = translated.mean(dim=(0, 2, 3)) / to_float(rendered).mean(dim=(0, 2, 3))
    assert blue < 0.7 * red
    assert torch.equal(train()(to_float(rendered), torch.Generator().manual_seed(0)), translated)
    assert asked == list(range(80))
