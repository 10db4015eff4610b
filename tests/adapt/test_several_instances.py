"""Pseudo-labelling and cut-paste on photos that show several parts, or several copies of one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from perception.adapt.context import PhaseContext
from perception.adapt.cut_paste import CutPaste, PatchSampler
from perception.adapt.pseudo_labelling import PseudoLabelling
from perception.adapt.pseudo_labels import PseudoLabel
from perception.data.augment import AugmentConfig
from perception.data.config import PhotoConfig
from perception.data.photos import ENOUGH_PHOTOS, Photo
from perception.data.samples import SampleMaker
from perception.data.warps import Warper
from perception.encoder.pose import NetworkConfig, PoseEncoder
from perception.encoder.targets import blank_targets, supervised_losses
from perception.formats.bop import Frame
from perception.geometry.camera import Camera
from perception.geometry.poses import rigid
from perception.geometry.raster import draw_depth
from perception.runtime.pose.maps import InputSpec, to_feature_map

CAMERA = Camera.centred(320, 240, 400.0)
POSES = [rigid(translation=np.array([x, 0, 0.7])) for x in (-0.06, 0.06)]
MASK = np.ones((16, 16), np.float32)


@pytest.fixture
def make_phase(mesh):
    """The photo has one instance in red and one in green, of which the teacher has labelled the first so many."""
    rgb = np.zeros((240, 320, 3), np.uint8)
    for channel, pose in enumerate(POSES):
        rgb[draw_depth(mesh.part, pose, CAMERA) > 0, channel] = 255

    def make(are_copies, labelled_count):
        more_parts = [] if are_copies else [replace(mesh.part, object_id=2)]
        labels = [
            PseudoLabel(0, pose, 1.0, MASK, part_index=0 if are_copies else index)
            for index, pose in enumerate(POSES[:labelled_count])
        ]
        return PhaseContext([Photo(rgb, CAMERA)], labels, mesh, InputSpec(64, 0.9, 12, crowded=are_copies), more_parts)

    return make


def pseudo_labelled_samples(phase, rng):
    hook = PseudoLabelling(PhotoConfig(pseudo_label_prob=1)).batch_hook(phase)
    warper = Warper(64, AugmentConfig(part_gain=1))
    maker = SampleMaker(phase.parts, warper, [], range_width=1)
    views = [hook.labelled_photo(warper, 0, rng) for _ in range(600)]
    return [maker.make(view, rng, is_rendered=False) for view in views if view is not None]


@pytest.mark.parametrize(("are_copies", "labelled_count"), [(False, 2), (True, 1), (True, 2)])
def test_a_labelled_part_or_any_copy_is_never_taught_as_background(are_copies, labelled_count, make_phase, rng):
    weights_on_the_other = []
    for sample in pseudo_labelled_samples(make_phase(are_copies, labelled_count), rng):
        shows_a_part = to_feature_map(sample["image"].max(axis=2).astype(np.float32)) > 200
        weights_on_the_other += sample["mask_weight"][shows_a_part & (sample["mask"] == 0)].tolist()
    assert len(weights_on_the_other) > 50
    assert np.mean(weights_on_the_other) < 0.02


def test_the_background_of_a_pile_is_never_trusted(make_phase, rng):
    phase = make_phase(are_copies=True, labelled_count=2)
    assert np.mean([sample["mask_weight"].mean() for sample in pseudo_labelled_samples(phase, rng)]) < 0.75
    sampler = PatchSampler(phase, trusted_confidence=0.4)
    assert all(sampler.draw_patch(64, rng).weight < 1 for _ in range(30))


@pytest.mark.parametrize(("labelled_count", "unlabelled_parts"), [(2, [False, False]), (1, [False, True])])
def test_a_photo_teaches_its_background_and_names_the_parts_that_it_may_hide(
    labelled_count, unlabelled_parts, make_phase, rng
):
    samples = pseudo_labelled_samples(make_phase(are_copies=False, labelled_count=labelled_count), rng)
    assert np.mean([sample["mask_weight"].mean() for sample in samples]) > 0.75
    assert all(sample["unlabelled_parts"].tolist() == unlabelled_parts for sample in samples)


@pytest.fixture
def phase_with_missed_parts(make_phase):
    """Each part is labelled in enough photos, and in each of them the other part is missed."""
    phase = make_phase(are_copies=False, labelled_count=2)
    hard_negatives = np.array([[160.0, 120, 60, 0.5]])
    count = 2 * ENOUGH_PHOTOS
    labels = [
        replace(phase.pseudo_labels[index % 2], photo_index=index, hard_negatives=hard_negatives)
        for index in range(count)
    ]
    return replace(phase, photos=phase.photos * count, pseudo_labels=labels)


@pytest.mark.parametrize("use", ["background_prob", "occluder_prob", "hard_negative_prob"])
def test_a_missed_part_in_a_pasted_patch_is_named(use, phase_with_missed_parts, rng):
    nothing_pasted = PhotoConfig(background_prob=0, occluder_prob=0, hard_negative_prob=0)
    hook = CutPaste(replace(nothing_pasted, **{use: 1})).batch_hook(phase_with_missed_parts)
    warper = Warper(64, AugmentConfig())
    maker = SampleMaker(phase_with_missed_parts.parts, warper, [hook], range_width=1)
    blank = Frame(np.zeros((64, 64, 3), np.uint8), np.zeros((64, 64), np.float32), Camera.centred(64, 64, 100.0), [])
    times_shown = np.zeros(2)
    for _ in range(200):
        negative = hook.negative_image(warper, rng)
        if negative is None:
            sample = maker.make(warper.warp_render(blank, rng), rng, is_rendered=True)
        else:
            sample = maker.make_negative(negative)
        shows_part = sample["image"][..., :2].max(axis=(0, 1)) > 100
        times_shown += shows_part
        assert sample["unlabelled_parts"][shows_part].all()
        assert sample["unlabelled_parts"].sum() == 1
        assert sample["mask_weight"].min() == 1
    assert times_shown.min() > 5


def test_a_seldom_labelled_part_gets_weak_negatives_from_the_photos_that_lack_it(phase_with_missed_parts, rng):
    first_part_only = [label for label in phase_with_missed_parts.pseudo_labels if label.part_index == 0]
    sampler = PatchSampler(replace(phase_with_missed_parts, pseudo_labels=first_part_only), trusted_confidence=0.4)
    patches = [sampler.draw_patch(16, rng) for _ in range(100)]
    assert {patch.unlabelled_parts for patch in patches if patch.weight == 1} == {frozenset({1})}
    assert {patch.unlabelled_parts for patch in patches if patch.weight < 1} == {frozenset(), frozenset({0})}


def test_only_a_part_that_is_named_as_unlabelled_is_not_taught_as_background(make_phase, rng):
    parts = make_phase(are_copies=False, labelled_count=2).parts
    config = NetworkConfig(backbone="test_resnet", pretrained=False, width=8, points=16)
    encoder = PoseEncoder(config, parts, InputSpec(64, 0.9, 12), rng)
    # Feature 0 means the first part, and feature 1 the second.
    with torch.no_grad():
        encoder.vote_head.weight[0, :2] = 4
        encoder.surface_head.weight[:, :2] = 20 * torch.eye(2).repeat_interleave(16, dim=0)
    features = torch.zeros(3, 16, 16, 8)
    features[:, 3, 5, 0] = 1
    features[:, 9, 2, 1] = 1
    features.requires_grad_()
    batch = default_collate([blank_targets(np.zeros((16, 16), np.float32))] * 3)
    batch["mask_weight"] = torch.ones(3, 16, 16)
    batch["unlabelled_parts"] = torch.tensor([[False, False], [False, True], [True, False]])

    supervised_losses(encoder, features, batch)["mask"].backward()
    gradients = torch.stack([features.grad[:, 3, 5, 0], features.grad[:, 9, 2, 1]], dim=1)
    relative_gradients = (gradients / gradients[0]).numpy()
    assert relative_gradients == pytest.approx(np.array([[1, 1], [1, 0], [0, 1]]), abs=1e-4)


def test_each_part_is_labelled_as_itself(make_phase, rng):
    for sample in pseudo_labelled_samples(make_phase(are_copies=False, labelled_count=2), rng):
        on_part = sample["on_part"]
        is_green = to_feature_map(sample["image"][..., 1].astype(np.float32))[on_part].mean() > 100
        is_second_part = sample["surface"][on_part][:, 0].mean() > 1  # The atlas has the parts in a row along x.
        assert is_green == is_second_part


def test_a_label_keeps_its_part_in_a_checkpoint():
    stored = PseudoLabel(3, POSES[0], 0.5, MASK, part_index=2).to_stored()
    assert PseudoLabel.from_stored(*stored).part_index == 2
