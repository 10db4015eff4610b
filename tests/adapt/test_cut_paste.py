from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.context import PhaseContext
from perception.adapt.cut_paste import CutPaste, PatchSampler, erase_parts, occluder_mask
from perception.data.augment import AugmentConfig
from perception.data.config import PhotoConfig
from perception.data.warps import Warper
from perception.runtime.pose.maps import InputSpec

RED = (255, 0, 0)
GREEN = (0, 255, 0)


def test_backgrounds_have_the_part_erased(labelled_photo, mesh):
    photo, label = labelled_photo
    assert photo.rgb.any()
    assert not erase_parts(photo, [label], [mesh.part]).any()


def test_patches_show_hard_negatives_more_often_than_the_rest_of_a_photo(labelled_photo, mesh, rng):
    photo, label = labelled_photo
    photo.rgb[20:40, 20:40] = RED

    def fraction_with_red(hard_negatives):
        phase = PhaseContext([photo], [replace(label, hard_negatives=hard_negatives)], mesh, InputSpec(48, 0.5, 9))
        patches = PatchSampler(phase, trusted_confidence=0.4)
        return np.mean([patches.draw_patch(48, rng).rgb[..., 0].mean() > 20 for _ in range(200)])

    assert fraction_with_red(np.tile([30.0, 30, 20, 0.5], (20, 1))) > 0.2
    assert fraction_with_red(np.zeros((0, 4))) < 0.05


def test_hard_negatives_are_framed_like_the_part_and_the_most_confident_come_most(labelled_photo, mesh, rng):
    photo, label = labelled_photo
    photo.rgb[20:40, 60:80] = RED
    photo.rgb[200:220, 20:40] = GREEN
    hard_negatives = np.tile([[70.0, 30, 20, 0.85], [30, 210, 20, 0.05]], (10, 1))
    phase = PhaseContext([photo], [replace(label, hard_negatives=hard_negatives)], mesh, InputSpec(48, 0.5, 9))
    hook = CutPaste(PhotoConfig(hard_negative_prob=1)).batch_hook(phase)
    warper = Warper(48, AugmentConfig(roll_deg=0))
    is_bright = np.array([hook.negative_image(warper, rng).rgb for _ in range(200)]) > 127

    squares = is_bright.any(axis=3)
    box_areas = squares.any(axis=1).sum(axis=1) * squares.any(axis=2).sum(axis=1)
    assert np.all(squares.sum(axis=(1, 2)) >= box_areas - 4), "roll_deg is 0, so only a corner may be missing"
    assert np.median(squares.mean(axis=(1, 2))) == pytest.approx(0.5**2, rel=0.15)
    red_and_green_at_centre = is_bright[:, 24, 24, :2].mean(axis=0)
    assert red_and_green_at_centre == pytest.approx([0.9, 0.1], abs=0.06)


def test_hard_negatives_take_their_fraction_of_a_batch_and_are_labelled_background(labelled_photo, batches_with):
    photo, label = labelled_photo
    label = replace(label, hard_negatives=np.tile([10.0, 10, 12, 0.5], (20, 1)))
    batch = batches_with(CutPaste(PhotoConfig(hard_negative_prob=0.3)), 200, [photo], [label])(0)
    is_negative = ~batch["rendered"]
    assert is_negative.mean() == pytest.approx(0.3, abs=0.08)
    assert not batch["mask"][is_negative].any()
    assert not batch["on_part"][is_negative].any()
    assert batch["mask_weight"][is_negative].all()


@pytest.mark.parametrize("side", [16, 64])
def test_occluders_hide_anything_from_little_to_most_of_a_part_of_any_size(side, rng):
    visible = np.zeros((96, 96), np.float32)
    visible[10 : 10 + side, 20 : 20 + side] = 1
    hidden_fractions = np.array([occluder_mask(visible, rng)[visible > 0].mean() for _ in range(200)])
    assert np.mean(hidden_fractions < 0.25) > 0.2
    assert np.mean(hidden_fractions > 0.5) > 0.2
    assert hidden_fractions.max() < 0.99
    assert occluder_mask(np.zeros_like(visible), rng).shape == (96, 96)
