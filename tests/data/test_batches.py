"""What goes into a batch, and in what order."""

from dataclasses import replace

import numpy as np
import pytest

from perception.data.augment import AugmentConfig
from perception.data.batches import Batches
from perception.data.hooks import Background, BatchHook
from perception.data.order import frames_of_rank, shuffled_order
from perception.data.photos import Photo
from perception.formats.dataset import Dataset
from perception.render.job import render_dataset
from perception.scene.config import ViewRanges


def make_batches(dataset, **changes):
    batches = Batches(dataset, range(len(dataset)), ViewRanges(48), AugmentConfig(), max_steps=100, num_labelled=24)
    return replace(batches, **changes)


@pytest.fixture
def frames_read(monkeypatch):
    """The index of each frame that is read from a dataset."""
    indices = []
    read_frame = Dataset.__getitem__

    def record(self, index):
        indices.append(index)
        return read_frame(self, index)

    monkeypatch.setattr(Dataset, "__getitem__", record)
    return indices


def test_an_epoch_shows_every_frame_once_from_a_few_shards_at_a_time():
    order = shuffled_order(40_123, seed=0, epoch=0)
    assert np.array_equal(np.sort(order), np.arange(40_123))
    assert len(np.unique(order[:10_000] // 500)) == 32
    assert not np.array_equal(order, shuffled_order(40_123, seed=0, epoch=1))


def test_pairs_have_the_same_labels_and_different_appearances(tiny_config, tmp_path):
    render_dataset(replace(tiny_config, appearances=2), 12, tmp_path, workers=1)
    dataset = Dataset(tmp_path)
    assert np.array_equal(dataset[4].depth, dataset[5].depth)
    assert np.abs(dataset[4].rgb.astype(int) - dataset[5].rgb).mean() > 10
    assert not np.array_equal(dataset[5].depth, dataset[6].depth)

    photo = Photo(dataset[0].rgb, dataset[0].camera)
    batch = make_batches(dataset, photos=[photo], num_pairs=4, num_unlabelled=4)(0)
    assert len(batch["image"]) == 28
    assert np.array_equal(batch["surface"][0:8:2], batch["surface"][1:8:2])
    assert not np.array_equal(batch["surface"][8], batch["surface"][9])


def test_the_curriculum_starts_with_unoccluded_parts(dataset, frames_read):
    def lowest_visible_fraction():
        return min(target.visible_fraction for index in frames_read for target in dataset.poses(index))

    batches = make_batches(dataset, curriculum=0.5, num_labelled=40)
    assert batches(0)["range_width"] == pytest.approx(0.3)
    assert lowest_visible_fraction() >= 0.7
    assert batches(50)["range_width"] == 1
    assert lowest_visible_fraction() < 0.7


def test_ranks_get_whole_shards_or_else_whole_scenes():
    shard_starts = np.arange(0, 5001, 500)
    many = [frames_of_rank(shard_starts, 4872, appearances=1, rank=rank, world_size=3) for rank in range(3)]
    assert many == [range(1500), range(1500, 3000), range(3000, 4872)]
    few = [frames_of_rank(shard_starts, 10, appearances=2, rank=rank, world_size=2) for rank in range(2)]
    assert few == [range(4), range(4, 10)]


def test_each_rank_reads_only_its_frames_and_has_its_own_seed(dataset, frames_read):
    make_batches(dataset, frames=range(16, 32), curriculum=0.5)(0)
    assert set(frames_read) <= set(range(16, 32))
    assert len(frames_read) == 24
    assert make_batches(dataset, rank=1)(0)["seed"] != make_batches(dataset)(0)["seed"]


def test_hooks_filter_renders_and_the_first_background_wins(dataset, frames_read):
    class SkipEveryTenth(BatchHook):
        def accepts_render(self, dataset, index, rng):
            return index % 10 != 0

    class PlainBackground(BatchHook):
        def __init__(self, weight):
            self.weight = weight

        def background(self, size, is_rendered, rng):
            return Background(np.zeros((size, size, 3), np.uint8), self.weight)

    hooks = [SkipEveryTenth(), PlainBackground(0.25), PlainBackground(0.5)]
    batch = make_batches(dataset, hooks=hooks, num_labelled=40)(0)
    assert len(frames_read) == 40
    assert all(index % 10 for index in frames_read)
    assert set(np.unique(batch["mask_weight"])) == {0.25, 1}
