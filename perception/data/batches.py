"""The order of the training data. A batch depends on the seed and its number, so any step can be resumed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from perception.adapt.mix import Mix
from perception.data.augment import AugmentConfig, CameraArtefacts
from perception.data.depth_noise import DepthNoiseConfig, sense_depth
from perception.data.samples import Sample, SampleMaker, depth_sample, empty_sample, random_border
from perception.formats.bop import Frame
from perception.formats.dataset import Dataset
from perception.scene.config import ViewRanges
from perception.scene.framing import small_view

_BLOCK, _BLOCKS_PER_WINDOW = 500, 32
_TRIES = 8  # Renders offered for one place in a batch.
_NARROWEST = 0.3


@lru_cache(maxsize=2)
def shuffled_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation that stays within a few shards at a time, so that the disk cache serves any size of dataset."""
    rng = np.random.default_rng([seed, 2, epoch])
    blocks = [np.arange(start, min(start + _BLOCK, count)) for start in rng.permutation(range(0, count, _BLOCK))]
    windows = (blocks[start : start + _BLOCKS_PER_WINDOW] for start in range(0, len(blocks), _BLOCKS_PER_WINDOW))
    return np.concatenate([rng.permutation(np.concatenate(window)) for window in windows])


def range_width(progress: float, curriculum: float) -> float:
    """How much of each range is in use: all of it from the share `curriculum` of the run."""
    return float(np.interp(progress, [0, curriculum], [_NARROWEST, 1])) if curriculum else 1.0


def training_view(dataset: Dataset, index: int, ranges: ViewRanges, seed: list[int]) -> Frame:
    """The frame itself, or a view cut from it if it is a whole one."""
    frame = dataset[index]
    return small_view(frame, dataset.parts, ranges, np.random.default_rng(seed)) if dataset.whole_frames else frame


@dataclass(frozen=True)
class Batches:
    """Batches by number, from the stretch `frames` of the dataset."""

    dataset: Dataset
    frames: range
    view: ViewRanges
    augment: AugmentConfig
    mix: Mix
    size: int
    real: int
    """Unlabelled images, which follow the labelled ones."""
    pairs: int
    """Scenes at the start that come twice in a row, in two looks. If there are any, so does each real image."""
    curriculum: float
    total: int
    """Batches in the whole run."""
    seed: int
    rank: int = 0
    depth_noise: DepthNoiseConfig | None = None
    """Only for an encoder that sees depth."""

    @cached_property
    def _artefacts(self) -> CameraArtefacts:
        return CameraArtefacts(self.augment)

    def _wanted(self, index: int, width: float, rng: np.random.Generator) -> bool:
        aim = self.mix.aim
        for target in self.dataset.poses(index)[:1] if aim or width < 1 else ():
            if target.visible_fraction < 1 - width or (aim and rng.random() >= aim.chance(target.camera_from_part)):
                return False
        return True

    def _choose(self, position: int, width: float, rng: np.random.Generator) -> int:
        count = len(self.frames)
        epoch, place = divmod(position, count)
        order = shuffled_order(count, self.seed, epoch)
        window = _BLOCK * _BLOCKS_PER_WINDOW
        for _ in range(_TRIES):
            if self._wanted(self.frames[order[place]], width, rng):
                break
            start = place - place % window
            place = int(rng.integers(start, min(start + window, count)))
        return self.frames[order[place]]

    def _render(self, index: int, seed: list[int]) -> Frame:
        return training_view(self.dataset, index, self.view, seed)

    def _composed(self, maker: SampleMaker, frame: Frame, warp: np.ndarray, rng: np.random.Generator) -> Sample:
        sample = maker.compose(frame, warp, True, rng)
        if self.depth_noise is None:
            return sample
        sensed = sense_depth(frame.depth, frame.camera.fx, self.depth_noise, rng)
        return sample | depth_sample(frame, sensed, warp, maker.size, random_border(rng))

    def _unlabelled(self, maker: SampleMaker, rng: np.random.Generator) -> Sample:
        if self.depth_noise is None:
            return {"image": self.mix.unlabelled(maker, rng)}
        photo = self.mix.any_photo(rng)
        assert photo.depth is not None
        view = small_view(Frame(photo.rgb, photo.depth, photo.camera, []), maker.parts, self.view, rng)
        view, warp = maker.frame_render(view, rng)
        return {"image": maker.cut(view.rgb, warp, cv2.BORDER_REPLICATE)} | depth_sample(
            view, view.depth, warp, maker.size
        )

    def __call__(self, number: int) -> Sample:
        rng, progress = np.random.default_rng([self.seed, 3, number, self.rank]), number / self.total
        width, mix = range_width(progress, self.curriculum), self.mix
        shares = mix.config.background_prob, width * mix.config.occluder_prob
        maker = SampleMaker(self.dataset.parts, self.view.size, self.augment.narrowed(width), mix.patches, *shares)
        samples: list[Sample] = []
        while len(samples) < self.size:
            paired = len(samples) < 2 * self.pairs
            decoy = None if paired else mix.decoy(maker, rng)
            if decoy is not None:
                samples.append(empty_sample(decoy))
                continue
            photo = None if paired else mix.labelled_photo(maker, progress, rng)
            if photo:
                samples.append(maker.compose(*photo, False, rng))
                continue
            index = self._choose(number * self.size + len(samples), width, rng)
            cut = [self.seed, 8, number, len(samples)]
            frame, warp = maker.frame_render(mix.painted(self._render(index, cut), rng), rng)
            samples.append(self._composed(maker, frame, warp, rng))
            if paired:
                twin = min(index ^ (self.dataset.appearances - 1), self.frames[-1])
                samples.append(self._composed(maker, self._render(twin, cut), warp, rng))
        repeats = 2 if self.pairs else 1
        real = [sample for _ in range(self.real // repeats) for sample in [self._unlabelled(maker, rng)] * repeats]
        batch = {name: np.stack([it[name] for it in samples + real if name in it]) for name in samples[0]}
        return batch | {
            "image": self._artefacts(list(batch["image"]), rng, width),
            "pairs": np.array(self.pairs),
            "width": np.array(width),
            "seed": np.array(rng.integers(2**31)),
        }


class BatchStream(IterableDataset):
    """Yields the batches `numbers`, shared out among a loader's workers."""

    def __init__(self, batches: Callable[[int], Sample], numbers: range) -> None:
        self._batches, self._numbers = batches, numbers

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        return map(self._batches, self._numbers[worker.id :: worker.num_workers] if worker else self._numbers)
