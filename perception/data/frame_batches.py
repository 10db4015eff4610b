"""Batches of whole frames. As with crops, a batch depends only on the seed, its number and its phase."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import torch

from perception.data.augment import AugmentConfig, CameraArtefacts
from perception.data.batches import Batch, range_width
from perception.data.depth_noise import DepthNoiseConfig, sense_depth
from perception.data.frame_photos import FramePhoto
from perception.data.frames import FrameSource, LabelledFrame, shift_image
from perception.data.hooks import FrameHook
from perception.data.order import shuffled_order
from perception.data.samples import Sample
from perception.encoder.depth import depth_planes
from perception.encoder.visuomotor import THUMBNAIL_STRIDE
from perception.runtime.pose.maps import STRIDE

_BATCH_STREAM = 9


def frame_sample(frame: LabelledFrame) -> Sample:
    """Returns the image with its targets. `encoder.visuomotor_losses` lists them."""
    height, width = frame.rgb.shape[:2]
    map_shape = (height // STRIDE, width // STRIDE)
    masks = np.array([_reduced(mask, STRIDE) for mask in frame.masks], np.float32).reshape(-1, *map_shape)
    sample = _image_sample(frame.rgb, frame.depth)
    if len(masks):
        sample["object_mask"] = frame.masks.max(axis=0)  # At the image's size, for CycleGAN.
    return sample | {
        "masks": masks,
        # What the methods must keep in place. With no mask, that is the whole image.
        "mask": masks.max(axis=0) if len(masks) else np.ones(map_shape, np.float32),
        "keypoints": frame.keypoints.astype(np.float32),
        "is_known": frame.is_known,
        "labels": frame.labels.astype(np.float32),
        "thumbnail": _reduced(frame.rgb, THUMBNAIL_STRIDE),
        "rendered": np.array(frame.is_rendered),
    }


def _image_sample(rgb: np.ndarray, depth: np.ndarray | None) -> Sample:
    if depth is None:
        return {"image": rgb}
    return {"image": rgb, "depth": depth_planes(torch.from_numpy(depth).float()).permute(2, 0, 1).numpy()}


def _reduced(image: np.ndarray, factor: int) -> np.ndarray:
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


@dataclass(frozen=True)
class FrameBatches:
    """Makes the batch of any step, when it is called with the step's number. The fields are as in `Batches`.

    Each unlabelled image adds to `foreground` (U, h, w): where the part can be, from 0 to 1, or all ones.
    """

    source: FrameSource
    frames: range
    augment: AugmentConfig
    max_steps: int
    num_labelled: int
    num_unlabelled: int = 0
    num_pairs: int = 0
    hooks: Sequence[FrameHook] = ()
    photos: Sequence[FramePhoto] = ()
    curriculum: float = 0.0
    seed: int = 0
    rank: int = 0
    depth_noise: DepthNoiseConfig | None = None

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, _BATCH_STREAM, step, self.rank])
        width = range_width(step / self.max_steps, self.curriculum)
        samples = [frame_sample(frame) for frame in self._labelled_frames(step, width, rng)]
        samples += self._unlabelled_samples(width, rng)

        names = dict.fromkeys(name for sample in samples for name in sample)
        batch = {name: np.stack([sample[name] for sample in samples if name in sample]) for name in names}
        batch["image"] = self._artefacts(list(batch["image"]), rng, width)
        batch["pairs"] = np.array(self.num_pairs)
        batch["range_width"] = np.array(width)
        batch["seed"] = np.array(rng.integers(2**31))
        return batch

    @cached_property
    def _artefacts(self) -> CameraArtefacts:
        return CameraArtefacts(self.augment, whole_frames=True)

    def _labelled_frames(self, step: int, width: float, rng: np.random.Generator) -> list[LabelledFrame]:
        frames: list[LabelledFrame] = []
        while len(frames) < self.num_labelled:
            slot = len(frames)
            epoch, position = divmod(step * self.num_labelled + slot, len(self.frames))
            index = self.frames[shuffled_order(len(self.frames), self.seed, epoch)[position]]
            if slot < 2 * self.num_pairs:
                other_index = min(index ^ (self.source.appearances - 1), self.frames[-1])
                chosen = [self._rendered_frame(index, rng), self._rendered_frame(other_index, rng)]
            else:
                chosen = [self._real_frame(rng) or self._rendered_frame(index, rng)]
            shift = self._random_shift(width, rng)
            frames += [frame.shifted(shift) for frame in chosen]
        return frames

    def _real_frame(self, rng: np.random.Generator) -> LabelledFrame | None:
        for hook in self.hooks:
            frame = hook.labelled_photo(rng)
            if frame is not None:
                return frame
        return None

    def _rendered_frame(self, index: int, rng: np.random.Generator) -> LabelledFrame:
        frame = self.source[index]
        if frame.depth is not None and self.depth_noise is not None:
            frame = replace(frame, depth=sense_depth(frame.depth, self.source.spec.focal, self.depth_noise, rng))
        for hook in self.hooks:
            frame = hook.edit_render(frame, rng)
        return frame

    def _unlabelled_samples(self, width: float, rng: np.random.Generator) -> list[Sample]:
        copies = 2 if self.num_pairs else 1
        samples = []
        for _ in range(self.num_unlabelled // copies):
            photo = self.photos[int(rng.integers(len(self.photos)))]
            shift = self._random_shift(width, rng)
            depth = None if photo.depth is None else shift_image(photo.depth, shift)
            moving = photo.moving_pixels
            foreground = np.ones(photo.rgb.shape[:2], np.float32) if moving is None else moving.astype(np.float32)
            sample = _image_sample(shift_image(photo.rgb, shift), depth)
            sample["foreground"] = _reduced(shift_image(foreground, shift), STRIDE)
            samples += [sample] * copies
        return samples

    def _random_shift(self, width: float, rng: np.random.Generator) -> np.ndarray:
        """Returns whole pixels (2,). The columns of a labels.csv may be positions, which a shift would make false."""
        spec = self.source.spec
        if spec.label_names and spec.workcell is None:
            return np.zeros(2, int)
        max_shift = round(self.augment.shift * width * spec.width)
        return rng.integers(-max_shift, max_shift, 2, endpoint=True)
