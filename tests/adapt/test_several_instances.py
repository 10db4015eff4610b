"""Pseudo-labelling and cut-paste on photos that show several parts, or several copies of one."""

from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.context import PhaseContext
from perception.adapt.cut_paste import PatchSampler
from perception.adapt.pseudo_labelling import PseudoLabelling
from perception.adapt.pseudo_labels import PseudoLabel
from perception.data.augment import AugmentConfig
from perception.data.config import PhotoConfig
from perception.data.photos import Photo
from perception.data.samples import SampleMaker
from perception.data.warps import Warper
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


@pytest.mark.parametrize("are_copies", [False, True])
@pytest.mark.parametrize("labelled_count", [1, 2])
def test_another_instance_is_never_taught_as_background(are_copies, labelled_count, make_phase, rng):
    weights_on_the_other = []
    for sample in pseudo_labelled_samples(make_phase(are_copies, labelled_count), rng):
        shows_a_part = to_feature_map(sample["image"].max(axis=2).astype(np.float32)) > 200
        weights_on_the_other += sample["mask_weight"][shows_a_part & (sample["mask"] == 0)].tolist()
    assert len(weights_on_the_other) > 50
    assert np.mean(weights_on_the_other) < 0.02


@pytest.mark.parametrize(
    ("are_copies", "labelled_count", "is_trusted"), [(False, 2, True), (False, 1, False), (True, 2, False)]
)
def test_the_background_is_trusted_only_if_no_instance_can_be_missing(
    are_copies, labelled_count, is_trusted, make_phase, rng
):
    phase = make_phase(are_copies, labelled_count)
    samples = pseudo_labelled_samples(phase, rng)
    assert (np.mean([sample["mask_weight"].mean() for sample in samples]) > 0.75) == is_trusted

    sampler = PatchSampler(phase, trusted_confidence=0.4)
    patches = [sampler.draw_patch(64, rng) for _ in range(30)]
    assert all((patch.weight == 1) == is_trusted for patch in patches)
    assert any(patch.rgb.any() for patch in patches) == (labelled_count == 1)


def test_each_part_is_labelled_as_itself(make_phase, rng):
    for sample in pseudo_labelled_samples(make_phase(are_copies=False, labelled_count=2), rng):
        on_part = sample["on_part"]
        is_green = to_feature_map(sample["image"][..., 1].astype(np.float32))[on_part].mean() > 100
        is_second_part = sample["surface"][on_part][:, 0].mean() > 1  # The atlas has the parts in a row along x.
        assert is_green == is_second_part


def test_a_label_keeps_its_part_in_a_checkpoint():
    stored = PseudoLabel(3, POSES[0], 0.5, MASK, part_index=2).to_stored()
    assert PseudoLabel.from_stored(*stored).part_index == 2
