"""The Lightning data module that both kinds of encoder share: one loader for each phase of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from perception.console import say
from perception.data.batches import Batch, BatchStream
from perception.data.config import DataConfig
from perception.data.hooks import Phase, Schedule, ScheduleState
from perception.data.order import frames_of_rank
from perception.data.samples import Sample
from perception.encoder.batch_masks import mask_indices
from perception.formats.files import fingerprint
from perception.formats.images import IMAGE_SUFFIXES
from perception.formats.recordings import photo_folder
from perception.machine import cores

_FRAMES_PER_VALIDATION_FRAME = 20
_MAX_VALIDATION_FRAMES = 128
_VALIDATION_BATCH_SIZE = 32
_IMAGES_PER_PAIR = 6  # A third of a batch is then in pairs.
_CORES_PER_WORKER = 4
_MAX_WORKERS = 12
_HOST_VALUES = ("pairs", "range_width", "seed")


class PhasedData(LightningDataModule, ABC):
    """Serves labelled images and unlabelled photos, one `Phase` of its `schedule` in each epoch.

    Checkpoints hold its state under the name of the subclass.
    """

    schedule: Schedule
    """Must be set before training starts."""

    def __init__(self, config: DataConfig) -> None:
        super().__init__()
        self.config = config
        self._phase: Phase[Any, Any] = Phase(range(0))
        self._resumed_step = 0

    @abstractmethod
    def check_inputs(self) -> None:
        """Raises one UserError that names all the data that is missing."""

    @property
    @abstractmethod
    def identity(self) -> Mapping[str, object]:
        """Plain values that change if the labelled data becomes another."""

    @property
    @abstractmethod
    def shard_starts(self) -> np.ndarray:
        """(shards + 1,) the index of each shard's first frame, and then the number of labelled frames."""

    @property
    @abstractmethod
    def appearances(self) -> int:
        """The number of consecutive frames that show one scene."""

    @property
    @abstractmethod
    def photos(self) -> Sequence[Any]:
        """The photos to train on. Each has an `rgb`."""

    @property
    @abstractmethod
    def scoring_photos(self) -> Sequence[Any]:
        """Those on which the label-free score chooses a checkpoint."""

    @abstractmethod
    def batches(self, num_labelled: int, num_unlabelled: int, num_pairs: int = 0) -> Callable[[int], Batch]:
        """Returns this process's batches of those sizes by step, put together as in the present phase."""

    @abstractmethod
    def _validation_sample(self, index: int) -> Sample:
        """Returns a labelled frame without augmentation."""

    @cached_property
    def photos_checksum(self) -> str:
        return fingerprint(*(photo.rgb for photo in [*self.photos, *self.scoring_photos]))

    def setup(self, stage: str) -> None:
        # Each phase needs a loader with its own hooks.
        self._attached_trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> DataLoader:
        # On resuming, Lightning may ask for the loader before it has restored its own step.
        step = max(self._attached_trainer.global_step, self._resumed_step)
        self._phase = self.schedule.start_phase(step)
        batch_size = self.config.batch_size
        num_unlabelled = self.config.real_batch_size if self._phase.needs_unlabelled else 0
        num_pairs = max(1, batch_size // _IMAGES_PER_PAIR) if self._phase.needs_pairs else 0
        stream = BatchStream(self.batches(batch_size, num_unlabelled, num_pairs), self._phase.steps)
        is_cuda = self._device.type == "cuda"
        return DataLoader(stream, batch_size=None, num_workers=self._num_workers, pin_memory=is_cuda)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """What the host reads stays there, as NumPy scalars. Apple's GPUs have no float64."""
        if self._attached_trainer.testing:  # A test batch holds no tensors.
            return batch
        moved = {}
        for name, value in (batch | mask_indices(batch)).items():
            if name in _HOST_VALUES:
                moved[name] = value.numpy()
            else:
                dtype = torch.float32 if value.dtype == torch.float64 else value.dtype
                moved[name] = value.to(dtype).to(device, non_blocking=device.type == "cuda")
        return moved

    def val_dataloader(self) -> DataLoader:
        held_out = range(self.num_training_frames, int(self.shard_starts[-1]))
        samples = [self._validation_sample(index) for index in held_out]
        return DataLoader(samples, batch_size=_VALIDATION_BATCH_SIZE)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        step = self._attached_trainer.global_step
        return {"step": step, **self.schedule.state_dict(), "photos": self.photos_checksum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_step = state_dict["step"]
        pseudo_labels = state_dict["sightings"]
        if state_dict["photos"] != self.photos_checksum:
            say("The photos have changed since the checkpoint, so their pseudo-labels are dropped.")
            pseudo_labels = []
        state = ScheduleState(
            surveyed_at=state_dict["surveyed_at"], photos_from=state_dict["photos_from"], sightings=pseudo_labels
        )
        self.schedule.load_state_dict(state)

    @property
    def num_training_frames(self) -> int:
        """The frames after these are held out for validation. A scene's appearances stay on one side."""
        num_frames = int(self.shard_starts[-1])
        num_held_out = min(_MAX_VALIDATION_FRAMES, max(1, num_frames // _FRAMES_PER_VALIDATION_FRAME))
        count = num_frames - num_held_out
        return max(1, count - count % self.appearances)

    def _photo_problems(self) -> list[str]:
        """Returns a message if `data.real` names a folder with no photos."""
        real = self.config.real
        if not real or any(path.suffix.lower() in IMAGE_SUFFIXES for path in photo_folder(real).rglob("*")):
            return []
        return [
            f"{real} holds no photos. Put about a hundred whole, unlabelled JPEG or PNG frames from the "
            "robot's camera there, with its camera.json, or train without them: -c configs/source_only.yaml."
        ]

    @property
    def _attached_trainer(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    @property
    def _device(self) -> torch.device:
        return self._attached_trainer.strategy.root_device

    @property
    def _frames_of_this_rank(self) -> range:
        trainer = self._attached_trainer
        return frames_of_rank(
            self.shard_starts, self.num_training_frames, self.appearances, trainer.global_rank, trainer.world_size
        )

    @property
    def _num_workers(self) -> int:
        if self.config.workers is not None:
            return self.config.workers
        return default_workers(cores() // self._attached_trainer.num_devices, self._device.type != "cpu")


def default_workers(cores_per_process: int, has_gpu: bool) -> int:
    """A GPU leaves all the cores but one to the loader. On a small CPU, the network needs them all."""
    if has_gpu:
        return int(np.clip(cores_per_process - 1, 1, _MAX_WORKERS))
    if cores_per_process <= _CORES_PER_WORKER:
        return 0
    return min(cores_per_process // _CORES_PER_WORKER, _MAX_WORKERS)
