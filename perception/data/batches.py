"""Puts batches together. A batch depends only on the seed, its number and its phase, so any step can be resumed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from perception.data.augment import AugmentConfig, CameraArtefacts
from perception.data.depth_noise import DepthNoiseConfig
from perception.data.hooks import BatchHook
from perception.data.order import WINDOW_FRAMES, shuffled_order
from perception.data.photos import Photo
from perception.data.samples import DEFAULT_FOCAL, Sample, SampleMaker, depth_sample
from perception.data.warps import Warper, random_patch
from perception.formats.bop import Frame
from perception.formats.dataset import Dataset
from perception.scene.config import ViewRanges
from perception.scene.framing import small_view

Batch = dict[str, np.ndarray]
"""Stacked samples. `image`, `depth` and `focal` go on past the labelled images, to the unlabelled ones.

    pairs: () the number of scenes at the start that come twice in a row.
    range_width: () the fraction of each augmentation's range that the curriculum allows so far.
    seed: () seeds the draws that the training step makes on the device.
"""

VIEW_STREAM = 8
"""The random stream that cuts views from whole frames."""
_BATCH_STREAM = 3
_MAX_RENDER_TRIES = 8  # Renders that are offered for one place in a batch.
_FIRST_RANGE_WIDTH = 0.3


def range_width(progress: float, curriculum: float) -> float:
    """Returns the fraction of each augmentation's range in use. It reaches 1 when `progress` reaches `curriculum`."""
    if not curriculum:
        return 1.0
    return float(np.interp(progress, [0, curriculum], [_FIRST_RANGE_WIDTH, 1]))


def training_view(dataset: Dataset, index: int, ranges: ViewRanges, seed: list[int]) -> Frame:
    """Returns a frame of the dataset, or a random view cut from it if the dataset holds whole frames."""
    frame = dataset[index]
    if not dataset.whole_frames:
        return frame
    return small_view(frame, dataset.parts, ranges, np.random.default_rng(seed))


@dataclass(frozen=True)
class Batches:
    """Makes the batch of any step, when it is called with the step's number."""

    dataset: Dataset
    frames: range
    """The stretch of the dataset that this process reads."""
    view: ViewRanges
    augment: AugmentConfig
    max_steps: int
    num_labelled: int
    num_unlabelled: int = 0
    """Real images, which follow the labelled ones."""
    num_pairs: int = 0
    """Scenes at the start that come twice in a row, in two appearances. If there are any, so does each real image."""
    hooks: Sequence[BatchHook] = ()
    photos: Sequence[Photo] = ()
    curriculum: float = 0.0
    seed: int = 0
    rank: int = 0
    depth_noise: DepthNoiseConfig | None = None
    """Only for an encoder that sees depth."""
    has_instance_masks: bool = True
    photo_focal: float = DEFAULT_FOCAL
    """This and the last are `SampleMaker`'s."""

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, _BATCH_STREAM, step, self.rank])
        width = range_width(step / self.max_steps, self.curriculum)
        warper = Warper(self.view.size, self.augment.narrowed(width))
        maker = SampleMaker(
            self.dataset.parts, warper, self.hooks, width, self.depth_noise, self.has_instance_masks, self.photo_focal
        )
        samples = self._labelled_samples(maker, step, rng)
        samples += self._unlabelled_samples(warper, rng)

        batch = {name: np.stack([sample[name] for sample in samples if name in sample]) for name in samples[0]}
        batch["image"] = self._artefacts(list(batch["image"]), rng, width)
        batch["pairs"] = np.array(self.num_pairs)
        batch["range_width"] = np.array(width)
        batch["seed"] = np.array(rng.integers(2**31))
        return batch

    @cached_property
    def _artefacts(self) -> CameraArtefacts:
        return CameraArtefacts(self.augment)

    def _labelled_samples(self, maker: SampleMaker, step: int, rng: np.random.Generator) -> list[Sample]:
        samples: list[Sample] = []
        while len(samples) < self.num_labelled:
            slot = len(samples)
            is_paired = slot < 2 * self.num_pairs
            real_sample = None if is_paired else self._real_sample(maker, step / self.max_steps, rng)
            if real_sample is None:
                samples += self._rendered_samples(maker, step, slot, is_paired, rng)
            else:
                samples.append(real_sample)
        return samples

    def _real_sample(self, maker: SampleMaker, progress: float, rng: np.random.Generator) -> Sample | None:
        """Returns a labelled real image from one of the hooks, or None if the next image is to be a render."""
        for hook in self.hooks:
            negative = hook.negative_image(maker.warper, rng)
            if negative is not None:
                return maker.make_negative(negative)
        for hook in self.hooks:
            photo = hook.labelled_photo(maker.warper, progress, rng)
            if photo is not None:
                return maker.make(photo, rng, is_rendered=False)
        return None

    def _rendered_samples(
        self, maker: SampleMaker, step: int, slot: int, is_paired: bool, rng: np.random.Generator
    ) -> list[Sample]:
        """Returns one render, and for a pair also the scene's other appearance under the same warp."""
        index = self._choose_render(step * self.num_labelled + slot, maker.range_width, rng)
        view_seed = [self.seed, VIEW_STREAM, step, slot]
        frame = training_view(self.dataset, index, self.view, view_seed)
        for hook in self.hooks:
            frame = hook.edit_render(frame, rng)
        warped = maker.warper.warp_render(frame, rng)
        samples = [maker.make(warped, rng, is_rendered=True)]
        if is_paired:
            # A scene has one appearance, or two in neighbouring frames.
            other_index = min(index ^ (self.dataset.appearances - 1), self.frames[-1])
            other_frame = training_view(self.dataset, other_index, self.view, view_seed)
            samples.append(maker.make(warped._replace(frame=other_frame), rng, is_rendered=True))
        return samples

    def _choose_render(self, images_so_far: int, width: float, rng: np.random.Generator) -> int:
        """Returns the index of the next frame in the shuffled order, or of another nearby if that one is rejected."""
        count = len(self.frames)
        epoch, position = divmod(images_so_far, count)
        order = shuffled_order(count, self.seed, epoch)
        for _ in range(_MAX_RENDER_TRIES):
            if self._accepts_render(self.frames[order[position]], width, rng):
                break
            window_start = position - position % WINDOW_FRAMES
            position = int(rng.integers(window_start, min(window_start + WINDOW_FRAMES, count)))
        return self.frames[order[position]]

    def _accepts_render(self, index: int, width: float, rng: np.random.Generator) -> bool:
        if width < 1:  # The curriculum admits occlusion gradually.
            targets = self.dataset.poses(index)
            if targets and targets[0].visible_fraction < 1 - width:
                return False
        return all(hook.accepts_render(self.dataset, index, rng) for hook in self.hooks)

    def _unlabelled_samples(self, warper: Warper, rng: np.random.Generator) -> list[Sample]:
        copies = 2 if self.num_pairs else 1
        samples = []
        for _ in range(self.num_unlabelled // copies):
            photo = self.photos[int(rng.integers(len(self.photos)))]
            if self.depth_noise is None:
                sample = {"image": self._unlabelled_image(warper, photo, rng)}
            else:
                sample = self._unlabelled_sample_with_depth(warper, photo, rng)
            samples += [sample] * copies
        return samples

    def _unlabelled_image(self, warper: Warper, photo: Photo, rng: np.random.Generator) -> np.ndarray:
        for hook in self.hooks:
            image = hook.unlabelled_image(warper, photo, rng)
            if image is not None:
                return image
        return random_patch(photo.rgb, warper.size, rng)

    def _unlabelled_sample_with_depth(self, warper: Warper, photo: Photo, rng: np.random.Generator) -> Sample:
        assert photo.depth is not None
        whole_frame = Frame(photo.rgb, photo.depth, photo.camera, [])
        view = small_view(whole_frame, self.dataset.parts, self.view, rng)
        image_from_view = warper.warp_render(view, rng).image_from_frame
        image = warper.cut(view.rgb, image_from_view, cv2.BORDER_REPLICATE)
        return {"image": image} | depth_sample(view, view.depth, image_from_view, warper.size)


class BatchStream(IterableDataset):
    """Yields the batches of `steps` in order. A loader's workers take turns to make them."""

    def __init__(self, batches: Callable[[int], Batch], steps: range) -> None:
        self._batches = batches
        self._steps = steps

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        steps = self._steps if worker is None else self._steps[worker.id :: worker.num_workers]
        return map(self._batches, steps)
