"""The data module of the visuomotor encoder: labelled whole frames from disk, and photos in memory."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from torch.utils.data import DataLoader

from perception.console import say
from perception.data.frame_batches import FrameBatches, frame_sample
from perception.data.frame_photos import FramePhoto, load_frame_photos
from perception.data.frames import FrameSource, depth_reader, open_frames, resize_depth
from perception.data.phased import PhasedData
from perception.data.photos import PhotoSplit, split_photos
from perception.data.samples import Sample
from perception.errors import UserError, require
from perception.formats.cameras import camera_among
from perception.formats.depth import DepthFiles
from perception.formats.image_folders import LABELS, read_labels
from perception.formats.images import read_image

_FRAMES_FOR_STATISTICS = 400
_MIN_LABEL_SCALE = 1e-4  # A label that never changes must not blow its rounding errors up.


class FrameData(PhasedData):
    def check_inputs(self) -> None:
        problems = self._photo_problems()
        require(not problems, "\n".join(problems))
        require(not self.config.labelled, "data.labelled is for pose encoders. Set it to null.")
        spec = self.source.spec
        if spec.workcell is None:
            supervision = [*spec.label_names, *(["masks"] if spec.keypoint_names else [])]
            labels = ", ".join(supervision) or f"no {LABELS} or masks, so self-supervised"
            say(f"A visuomotor encoder, from {len(self.source):,} images at {spec.width} x {spec.height}: {labels}.")

    @cached_property
    def source(self) -> FrameSource:
        return open_frames(self.config.synthetic, self.config.inputs, self.config.image_width)

    @property
    def identity(self) -> Mapping[str, object]:
        return self.source.identity

    @property
    def shard_starts(self) -> np.ndarray:
        return self.source.shard_starts

    @property
    def appearances(self) -> int:
        return self.source.appearances

    @property
    def photos(self) -> list[FramePhoto]:
        return self._photo_split.training

    @property
    def scoring_photos(self) -> list[FramePhoto]:
        return self._photo_split.scoring

    def label_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean (L,) and the standard deviation (L,) of the labels, over a sample of the training frames."""
        if not self.source.spec.label_names:
            return np.zeros(0), np.ones(0)
        rng = np.random.default_rng(0)  # Evenly spaced frames could all be of one camera.
        indices = rng.permutation(self.num_training_frames)[:_FRAMES_FOR_STATISTICS]
        labels = np.ma.masked_invalid([self.source[int(index)].labels for index in indices])
        return labels.mean(axis=0).filled(0), np.maximum(labels.std(axis=0).filled(1), _MIN_LABEL_SCALE)

    def batches(self, num_labelled: int, num_unlabelled: int, num_pairs: int = 0) -> FrameBatches:
        trainer = self._attached_trainer
        return FrameBatches(
            source=self.source,
            frames=self._frames_of_this_rank,
            augment=self.config.augment,
            max_steps=trainer.max_steps,
            num_labelled=num_labelled,
            num_unlabelled=num_unlabelled,
            num_pairs=num_pairs,
            hooks=self._phase.hooks,
            photos=self._phase.photos,
            curriculum=self.config.curriculum,
            seed=self.config.seed,
            rank=trainer.global_rank,
            depth_noise=self.config.depth_noise,
        )

    def test_dataloader(self) -> DataLoader:
        """Yields each image of `data.test`, with its `state` (S,). What its labels.csv lacks is NaN."""
        folder = self.config.test
        if folder is None:
            raise UserError(f"data.test is not set. Give a folder of images with a {LABELS}, as --data.test.")
        spec = self.source.spec
        table = read_labels(folder / LABELS)
        require(
            set(table.names) & set(spec.state_names),
            f"{folder / LABELS} has none of the encoder's labels, which are {', '.join(spec.state_names) or 'none'}.",
        )
        size = (spec.width, spec.height)
        depths = self._depth_files(folder)
        samples = []
        for path, row in zip(table.files, table.values, strict=True):
            values = dict(zip(table.names, row, strict=True))
            rgb = read_image(path)
            sample = {"state": np.array([values.get(name, np.nan) for name in spec.state_names], np.float32)}
            if depths:
                rgb, depth = depths.read(path, rgb)
                sample["depth"] = resize_depth(depth, size)
            samples.append(sample | {"image": cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)})
        return DataLoader(samples, batch_size=self.config.batch_size)  # type: ignore[arg-type]

    @cached_property
    def _photo_split(self) -> PhotoSplit[FramePhoto]:
        real = self.config.real
        if real is None:
            return PhotoSplit([], [])
        photos = load_frame_photos(real, self.source.spec, self.config.photos.max_photos, self._depth_files(real))
        return split_photos(photos)

    def _depth_files(self, folder: Path) -> DepthFiles | None:
        if self.config.inputs == "rgb":
            return None
        return depth_reader(self.config.camera or camera_among(folder) or folder / "camera.json", self.config.inputs)

    def _validation_sample(self, index: int) -> Sample:
        return frame_sample(self.source[index])
