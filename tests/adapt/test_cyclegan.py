import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from perception.adapt import CycleGAN
from perception.adapt.cyclegan import part_movement
from perception.adapt.translator import Translator, train_translator
from perception.data.augment import to_float
from perception.data.samples import plain_sample
from perception.errors import UserError


def test_the_released_argument_names_still_work():
    method = CycleGAN(share=0.3, most_movement=2.0)
    assert method.prob == method.share == 0.3
    assert method.max_movement == method.most_movement == 2.0
    method.share = 0.6
    method.most_movement = 3.0
    assert method.prob == 0.6
    assert method.max_movement == 3.0
    with pytest.raises(UserError, match="two names of one key"):
        CycleGAN(share=0.3, prob=0.3)


def test_the_networks_are_stored_under_their_released_names():
    assert {key.split(".")[0] for key in Translator().state_dict()} == {"painters", "critics"}


def test_movement_measures_shifts_and_growth_but_not_recolouring(renders, rng):
    def warped(image, warp):
        return cv2.warpAffine(image, warp, (64, 64), borderMode=cv2.BORDER_REFLECT)

    movements = []
    for index in range(30):
        frame = renders[index]
        if not frame.instances or frame.instances[0].visible.sum() <= 600:
            continue
        mask = frame.instances[0].visible
        image = frame.rgb / np.float32(255)
        centre = np.argwhere(mask)[:, ::-1].mean(axis=0)
        changed_images = [
            warped(image, np.array([[1, 0, 1.5], [0, 1, 0]])),
            warped(image, cv2.getRotationMatrix2D(centre.tolist(), 0, 1.12)),
            0.2 + 0.5 * image[..., ::-1] ** 1.4,
            rng.random(image.shape, np.float32),
        ]
        movements.append([part_movement(image, changed, mask) for changed in changed_images])
    shifted, grown, recoloured, replaced = np.median(movements, axis=0)
    assert shifted == pytest.approx(1.5, abs=0.2)
    assert grown > 1
    assert recoloured < 0.3
    assert replaced == np.inf


def test_translations_that_leave_the_part_in_place_are_kept(last_step, monkeypatch):
    monkeypatch.setattr(Translator, "to_real", lambda self, rendered, rng: 0.8 * rendered)
    images = to_float(last_step.batch["image"])
    method = CycleGAN(prob=1, steps=1)
    assert torch.allclose(method.restyle(images, last_step), 0.8 * images)
    assert (last_step.run.folder / "translator.ckpt").is_file()
    assert not method.state_dict()


def test_translations_that_move_the_part_are_dropped(last_step, scalars, monkeypatch):
    monkeypatch.setattr(Translator, "to_real", lambda self, rendered, rng: rendered.roll(3, dims=3))
    images = to_float(last_step.batch["image"])
    restyled = CycleGAN(prob=1, steps=1).restyle(images, last_step)
    shows_part = last_step.batch["mask"].amax(dim=(1, 2)) > 0.9
    assert torch.equal(restyled[shows_part], images[shows_part])
    assert scalars["cyclegan/dropped_share"] > 0.7


@pytest.mark.e2e
def test_the_translator_learns_a_tint_and_resumes(dataset, encoder, tmp_path):
    batch = default_collate([plain_sample(dataset[index], dataset.parts) for index in range(4)])
    rendered = to_float(batch["image"])
    tinted = (batch["image"] * torch.tensor([1, 0.7, 0.3])).byte()
    batch["image"] = torch.cat([batch["image"], tinted])
    batch["seed"] = torch.tensor(0)
    steps_trained = []

    def batches(step):
        steps_trained.append(step)
        return batch

    def train_and_translate():
        teacher = encoder.requires_grad_(False)
        translator = train_translator(tmp_path / "translator.ckpt", 80, batches, teacher, 0.1, torch.float32, seed=0)
        return translator.to_real(rendered, torch.Generator().manual_seed(0))

    translated = train_and_translate()
    red_gain, _, blue_gain = translated.mean(dim=(0, 2, 3)) / rendered.mean(dim=(0, 2, 3))
    assert blue_gain < 0.7 * red_gain
    assert torch.equal(train_and_translate(), translated)
    assert steps_trained == list(range(80))
