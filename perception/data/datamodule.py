"""The Lightning data module: renders from disk, and photos in memory."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from perception.console import say
from perception.data.batches import VIEW_STREAM, Batches, BatchStream, training_view
from perception.data.config import DataConfig
from perception.data.hooks import Phase, Schedule, ScheduleState
from perception.data.order import frames_of_rank
from perception.data.photos import Photo, PhotoSplit, find_camera, load_photos, split_photos
from perception.data.samples import Sample, depth_sample, plain_sample
from perception.errors import UserError, require
from perception.formats.bop import find_scene, read_scene_images, read_targets
from perception.formats.cameras import camera_among
from perception.formats.configs import build
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.depth import depth_files
from perception.formats.files import fingerprint
from perception.formats.images import IMAGE_SUFFIXES
from perception.formats.recordings import photo_folder
from perception.machine import cores
from perception.runtime.pose.maps import InputSpec
from perception.scene.config import SceneConfig

_FRAMES_PER_VALIDATION_FRAME = 20
_MAX_VALIDATION_FRAMES = 128
_VALIDATION_BATCH_SIZE = 32
_IMAGES_PER_PAIR = 6  # A third of a batch is then in pairs.
_CORES_PER_WORKER = 4
_MAX_WORKERS = 12


class EncoderData(LightningDataModule):
    """Serves labelled renders and unlabelled photos, one `Phase` of its `schedule` in each epoch.

    Checkpoints hold its state under the name of this class.
    """

    schedule: Schedule
    """Must be set before training starts."""

    def __init__(self, config: DataConfig) -> None:
        super().__init__()
        self.config = config
        self._phase = Phase(range(0))
        self._resumed_step = 0

    def check_inputs(self) -> None:
        """Raises one UserError that names all the data that is missing."""
        config = self.config
        problems = []
        if not is_dataset(config.synthetic):
            problems.append(
                f"{config.synthetic} holds no rendered dataset. "
                f"Make one with `sim2real render --n 20000 --mesh YOUR_MESH --out {config.synthetic}`."
            )
        if config.real:
            files = photo_folder(config.real).rglob("*")
            if not any(path.suffix.lower() in IMAGE_SUFFIXES for path in files):
                problems.append(
                    f"{config.real} holds no photos. Put about a hundred whole, unlabelled JPEG or PNG frames from the "
                    "robot's camera there, with its camera.json, or train without them: -c configs/source_only.yaml."
                )
        require(not problems, "\n".join(problems))
        require(
            self.can_mix_photos or not config.labelled,
            "data.labelled needs an RGB encoder of one part. Set it to null.",
        )
        if config.real and not self.can_mix_photos:
            say("With several parts or depth, photos reach training only through methods that align, such as DANN.")

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(self.config.synthetic)
        require(len(dataset) >= 2, f"{self.config.synthetic} has a single frame. Render more, with a larger --n.")
        return dataset

    @cached_property
    def input_spec(self) -> InputSpec:
        """What a pose encoder that is trained on this dataset expects of its input."""
        view = self._scene.view
        max_instances = self._scene.part.instances[1]
        is_crowded = max_instances > 1 and self.dataset.manifest.inputs["backend"] != "bop"
        mean_crop_span = (view.crop_span[0] * view.crop_span[1]) ** 0.5
        smallest_diameter = view.detection_span[0] * view.size  # Pixels.
        return InputSpec(view.size, mean_crop_span, smallest_diameter, self.config.inputs, is_crowded)

    @property
    def can_mix_photos(self) -> bool:
        """Whether photos can be labelled or pasted. Both take a photo to show one part at most, and ignore depth."""
        return self.config.inputs == "rgb" and not self.input_spec.crowded and len(self.dataset.object_ids) == 1

    @property
    def photos(self) -> list[Photo]:
        """The photos to train on."""
        return self._photo_split.training

    @property
    def scoring_photos(self) -> list[Photo]:
        return self._photo_split.scoring

    @cached_property
    def photos_checksum(self) -> str:
        return fingerprint(*(photo.rgb for photo in self.photos + self.scoring_photos))

    def batches(self, num_labelled: int, num_unlabelled: int, num_pairs: int = 0) -> Batches:
        """Returns this process's batches of those sizes, put together as in the present phase."""
        trainer = self._attached_trainer
        frames = frames_of_rank(
            self.dataset.shard_starts,
            self._num_training_frames,
            self.dataset.appearances,
            trainer.global_rank,
            trainer.world_size,
        )
        return Batches(
            dataset=self.dataset,
            frames=frames,
            view=self._scene.view,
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
            depth_noise=None if self.config.inputs == "rgb" else self.config.depth_noise,
        )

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
        return DataLoader(stream, batch_size=None, num_workers=self._num_workers)

    def val_dataloader(self) -> DataLoader:
        held_out = range(self._num_training_frames, len(self.dataset))
        samples = [self._validation_sample(index) for index in held_out]
        return DataLoader(samples, batch_size=_VALIDATION_BATCH_SIZE)  # type: ignore[arg-type]

    def test_dataloader(self) -> DataLoader:
        """Yields each image of `data.test` with its targets."""
        if self.config.test is None:
            raise UserError("data.test is not set. Give a labelled BOP scene with --data.test.")
        scene = find_scene(self.config.test)
        targets = read_targets(scene)
        images = [(image, targets.get(image.image_id, [])) for image in read_scene_images(scene)]
        return DataLoader(images, batch_size=None, collate_fn=tuple)  # type: ignore[arg-type]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if self._attached_trainer.testing:  # A test batch holds no tensors.
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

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
    def _attached_trainer(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    @cached_property
    def _scene(self) -> SceneConfig:
        return build(SceneConfig, self.dataset.manifest.config["scene"], str(self.config.synthetic))

    @cached_property
    def _photo_split(self) -> PhotoSplit:
        config = self.config
        if config.real is None:
            return PhotoSplit([], [])
        camera_file = config.camera or camera_among(config.real) or config.real / "camera.json"
        depths = depth_files(config.inputs, camera_file)
        photos = load_photos(config.real, find_camera(config.real, config.camera), config.photos.max_photos, depths)
        return split_photos(photos) if self.can_mix_photos else PhotoSplit(photos, [])

    @property
    def _num_training_frames(self) -> int:
        """The frames after these are held out for validation. A scene's appearances stay on one side."""
        num_held_out = min(_MAX_VALIDATION_FRAMES, max(1, len(self.dataset) // _FRAMES_PER_VALIDATION_FRAME))
        count = len(self.dataset) - num_held_out
        return max(1, count - count % self.dataset.appearances)

    @property
    def _num_workers(self) -> int:
        if self.config.workers is not None:
            return self.config.workers
        if cores() <= _CORES_PER_WORKER:
            return 0
        return min(cores() // _CORES_PER_WORKER, _MAX_WORKERS)

    def _validation_sample(self, index: int) -> Sample:
        frame = training_view(self.dataset, index, self._scene.view, [VIEW_STREAM, index])
        sample = plain_sample(frame, self.dataset.parts)
        if self.config.inputs != "rgb":
            sample |= depth_sample(frame, frame.depth, np.eye(2, 3), self.input_spec.size)
        return sample
