"""What goes into a batch."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.few_labels import load_labelled
from perception.adapt.mix import Mix, PhotoConfig
from perception.adapt.viewpoint_sampling import Aim
from perception.data.augment import AugmentConfig
from perception.data.batches import Batches, shuffled_order
from perception.data.photos import Photo, PseudoLabel
from perception.errors import UserError
from perception.formats.dataset import Dataset
from perception.geometry.poses import rigid, rotation_from_vector
from perception.metrics.pose import iou
from perception.render.job import render_dataset
from perception.runtime.pose.maps import InputSpec
from perception.scene.config import ViewRanges
from perception.training.distributed import own_frames

OPTICS = InputSpec(48, 0.9, 9)


def batches(dataset, photos=(), labelled=(), **changes):
    mix = Mix(PhotoConfig(occluder_prob=0), dataset.mesh, OPTICS, photos, [], list(labelled))
    return replace(
        Batches(dataset, range(len(dataset)), ViewRanges(48), AugmentConfig(), mix, 24, 0, 0, 0.0, 100, 0), **changes
    )


def test_an_epoch_shows_every_frame_once_from_a_few_shards_at_a_time():
    order = shuffled_order(40_123, 0, 0)
    assert np.array_equal(np.sort(order), np.arange(40_123))
    assert len(np.unique(order[:10_000] // 500)) == 32
    assert not np.array_equal(order, shuffled_order(40_123, 0, 1))


def test_pairs_share_their_labels_and_not_their_look(tiny_config, tmp_path):
    render_dataset(replace(tiny_config, appearances=2), 12, tmp_path, workers=1)
    dataset = Dataset(tmp_path)
    assert np.array_equal(dataset[4].depth, dataset[5].depth)
    assert np.abs(dataset[4].rgb.astype(int) - dataset[5].rgb).mean() > 10
    assert not np.array_equal(dataset[5].depth, dataset[6].depth)
    batch = batches(dataset, [Photo(dataset[0].rgb, dataset[0].camera)], pairs=4, real=4)(0)
    assert len(batch["image"]) == 28
    assert np.array_equal(batch["surface"][0:8:2], batch["surface"][1:8:2])
    assert not np.array_equal(batch["surface"][8], batch["surface"][9])


def test_decoys_take_their_share_of_a_batch_and_teach_that_nothing_is_there(dataset):
    frame = next(frame for frame in map(dataset.__getitem__, range(len(dataset))) if frame.instances)
    decoys = np.tile([10.0, 10, 12, 0.5], (20, 1))
    sighting = PseudoLabel(0, frame.instances[0].camera_from_part, 1.0, np.ones((12, 12), np.float32), decoys)
    config = PhotoConfig(hard_negative_prob=0.3, pseudo_label_prob=0)
    mix = Mix(config, dataset.mesh, OPTICS, [Photo(frame.rgb, frame.camera)], [sighting], [])
    batch = batches(dataset, mix=mix, size=200)(0)
    empty = ~batch["rendered"]
    assert empty.mean() == pytest.approx(0.3, abs=0.08)
    assert not batch["mask"][empty].any()
    assert not batch["on_part"][empty].any()
    assert batch["mask_weight"][empty].all()


def test_the_curriculum_starts_with_parts_in_plain_sight(dataset, monkeypatch):
    read, shares = Dataset.__getitem__, []

    def spy(self, index):
        shares.extend(target.visible_fraction for target in self.poses(index))
        return read(self, index)

    monkeypatch.setattr(Dataset, "__getitem__", spy)
    stream = batches(dataset, curriculum=0.5, size=40)
    assert stream(0)["width"] == pytest.approx(0.3)
    assert min(shares) >= 0.7
    assert stream(50)["width"] == 1
    assert min(shares) < 0.7
    assert AugmentConfig(exposure=4, noise=0.2).narrowed(0.5).exposure == 2


def test_aiming_keeps_views_like_the_photos_and_some_of_the_rest(mesh):
    def turned(angle):
        return rigid(rotation_from_vector(np.array([angle, 0, 0])), np.array([0, 0, 5.0]))

    aim = Aim(mesh.part, [turned(0), turned(3)], 0.2)
    assert [aim.chance(turned(angle)) for angle in (0.1, 1.5, 2.9)] == pytest.approx([1, 0.2, 1], abs=0.01)


def test_labelled_frames_take_a_rising_share_and_never_come_from_a_test_folder(run, dataset, tmp_path):
    part = dataset.mesh.part
    with pytest.raises(UserError, match="under a test folder"):
        load_labelled(run / "stand_in/test", part, OPTICS, 10)
    (tmp_path / "link").symlink_to(run / "stand_in/test/000000")
    with pytest.raises(UserError, match="under a test folder"):
        load_labelled(tmp_path / "link", part, OPTICS, 10)
    scene = shutil.copytree(run / "stand_in/test/000000", tmp_path / "train/000000")
    views = load_labelled(scene, part, OPTICS, 10)
    assert np.median([iou(close.instances[0].visible, close.instances[0].mask) for close, _ in views]) > 0.8
    stream = batches(dataset, labelled=views, size=100)
    assert 1 - stream(0)["rendered"].mean() == pytest.approx(0.05, abs=0.05)
    assert 1 - stream(99)["rendered"].mean() == pytest.approx(0.4, abs=0.1)


def test_each_rank_reads_its_own_shards(dataset, monkeypatch):
    starts = np.arange(0, 5001, 500)
    assert [own_frames(starts, 4872, 1, rank, 3) for rank in range(3)] == [
        range(1500),
        range(1500, 3000),
        range(3000, 4872),
    ]
    assert [own_frames(starts, 10, 2, rank, 2) for rank in range(2)] == [range(4), range(4, 10)]
    read, frame = [], Dataset.__getitem__
    monkeypatch.setattr(Dataset, "__getitem__", lambda self, index: read.append(index) or frame(self, index))
    batches(dataset, frames=range(16, 32), curriculum=0.5)(0)
    assert set(read) <= set(range(16, 32))
    assert len(read) == 24
    assert batches(dataset, rank=1)(0)["seed"] != batches(dataset)(0)["seed"]
