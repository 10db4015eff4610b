"""The Lightning data module: renders from disk, photos in memory."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from perception.adapt.few_labels import load_labelled
from perception.adapt.mix import Mix, PhotoConfig
from perception.adapt.pseudo_labelling import survey
from perception.console import say
from perception.data.augment import AugmentConfig
from perception.data.batches import Batches, BatchStream, training_view
from perception.data.depth_noise import DepthNoiseConfig
from perception.data.photos import Photo, PseudoLabel, find_camera, load_photos, split_photos
from perception.data.samples import depth_sample, plain_sample
from perception.encoder.inference import torch_pose_estimator
from perception.errors import UserError, require
from perception.formats.bop import Frame, find_scene, read_scene_images, read_targets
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
from perception.training.distributed import own_frames

_MAX_HELD_OUT = 128


class EncoderData(LightningDataModule):
    """Labelled renders and unlabelled photos.

    Args:
        synthetic: A dataset from `sim2real render`. Its last frames are held out for validation.
        real: A folder of whole, unlabelled photos from the robot's camera. null trains on renders alone.
        camera: The photos' camera file. Without it, `camera.json` among them, or else a 60 degree lens.
        labelled: A BOP scene of a few labelled real frames to train on as well. Never one under a test folder.
        test: A labelled BOP scene. Only the `test` command reads it.
        batch_size: Labelled images in a step.
        real_batch_size: Unlabelled images in a step, when the model has methods that align features.
        workers: Loader processes. By default none on a small machine, where the network needs every core.
        seed: Decides the order and the augmentation.
        curriculum: Share of the run over which augmentation and occlusion widen to their full ranges.
        augment: Changes made to every training image.
        photos: How the photos are mixed into the labelled images.
        inputs: What the encoder sees. With depth, each photo needs a depth image.
        depth_noise: Faults added to the rendered depth.
    """

    def __init__(
        self,
        synthetic: Path = Path("datasets/synthetic"),
        real: Path | None = Path("datasets/real"),
        camera: Path | None = None,
        labelled: Path | None = None,
        test: Path | None = None,
        batch_size: int = 24,
        real_batch_size: int = 6,
        workers: int | None = None,
        seed: int = 0,
        curriculum: float = 0.0,
        augment: AugmentConfig = AugmentConfig(),  # noqa: B008 - LightningCLI reads the defaults from it.
        photos: PhotoConfig = PhotoConfig(),  # noqa: B008
        inputs: Literal["rgb", "depth", "rgbd"] = "rgb",
        depth_noise: DepthNoiseConfig = DepthNoiseConfig(),  # noqa: B008
    ) -> None:
        super().__init__()
        require(min(batch_size, real_batch_size) >= 2, "data.batch_size and data.real_batch_size must be at least 2.")
        require(0 <= curriculum <= 1, f"data.curriculum is {curriculum}. It is a share of the run, between 0 and 1.")
        self.synthetic, self.real, self.camera, self.test = synthetic, real, camera, test
        self.batch_size, self.real_batch_size, self.seed, self.augment = batch_size, real_batch_size, seed, augment
        self.workers = (0 if cores() <= 4 else min(cores() // 4, 12)) if workers is None else workers
        self.labelled, self.curriculum, self.photo_config = labelled, curriculum, photos
        self.inputs, self.depth_noise = inputs, depth_noise
        self.photos_from: int | None = None
        """The step from which real pixels reach training."""
        self._sightings: list[PseudoLabel] = []
        self.surveyed_at, self._resumed_at = -1, 0

    def check_inputs(self) -> None:
        """Names everything that is missing at once."""
        problems = []
        if not is_dataset(self.synthetic):
            problems.append(
                f"{self.synthetic} holds no rendered dataset. "
                f"Make one with `sim2real render --n 20000 --mesh YOUR_MESH --out {self.synthetic}`."
            )
        if self.real and not any(it.suffix.lower() in IMAGE_SUFFIXES for it in photo_folder(self.real).rglob("*")):
            problems.append(
                f"{self.real} holds no photos. Put about a hundred whole, unlabelled JPEG or PNG frames from the "
                "robot's camera there, with its camera.json, or train without them: -c configs/source_only.yaml."
            )
        require(not problems, "\n".join(problems))
        require(
            self.mixes_photos or not self.labelled, "data.labelled needs an RGB encoder of one part. Set it to null."
        )
        if self.real and not self.mixes_photos:
            say("With several parts or depth, photos reach training only through methods that align, such as DANN.")
        if self._labelled_views:
            say(f"Training also on {len(self._labelled_views)} labelled real views from {self.labelled}.")

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(self.synthetic)
        require(len(dataset) >= 2, f"{self.synthetic} has a single frame. Render more, with a larger --n.")
        return dataset

    @cached_property
    def _scene(self) -> SceneConfig:
        return build(SceneConfig, self.dataset.manifest.config["scene"], str(self.synthetic))

    @cached_property
    def input_spec(self) -> InputSpec:
        view = self._scene.view
        crowded = self._scene.part.instances[1] > 1 and self.dataset.manifest.inputs["backend"] != "bop"
        span = (view.crop_span[0] * view.crop_span[1]) ** 0.5
        return InputSpec(view.size, span, view.detection_span[0] * view.size, self.inputs, crowded)

    @property
    def mixes_photos(self) -> bool:
        """Surveys and photo patches take each photo to show one part at most, and have no depth to paste."""
        return self.inputs == "rgb" and not self.input_spec.crowded and len(self.dataset.object_ids) == 1

    @cached_property
    def _split(self) -> tuple[list[Photo], list[Photo]]:
        if self.real is None:
            return [], []
        depths = depth_files(self.inputs, self.camera or camera_among(self.real) or self.real / "camera.json")
        photos = load_photos(self.real, find_camera(self.real, self.camera), self.photo_config.max_photos, depths)
        return split_photos(photos) if self.mixes_photos else (photos, [])

    @property
    def photos(self) -> list[Photo]:
        return self._split[0]

    @property
    def scoring_photos(self) -> list[Photo]:
        return self._split[1]

    @cached_property
    def photos_checksum(self) -> str:
        return fingerprint(*(photo.rgb for photo in self.photos + self.scoring_photos))

    @cached_property
    def _labelled_views(self) -> list[tuple[Frame, Frame]]:
        part = self.dataset.mesh.part
        return (
            load_labelled(self.labelled, part, self.input_spec, self.photo_config.max_photos) if self.labelled else []
        )

    @property
    def _training_frames(self) -> int:
        frames = len(self.dataset) - min(_MAX_HELD_OUT, max(1, len(self.dataset) // 20))
        return max(1, frames - frames % self.dataset.appearances)

    @property
    def _trainer(self) -> Any:
        assert self.trainer is not None
        return self.trainer

    def setup(self, stage: str) -> None:
        # An epoch is the stretch between two surveys, and each needs a loader made with the new sightings.
        self._trainer.reload_dataloaders_every_n_epochs = 1

    def _survey(self, step: int) -> None:
        estimator = torch_pose_estimator(self._trainer.lightning_module.teacher)
        self._sightings = survey(estimator, self.photos, self._sightings, np.random.default_rng([self.seed, 7, step]))
        self.surveyed_at = step
        trusted = sum(seen.confidence >= self.photo_config.trusted_confidence for seen in self._sightings)
        say(f"Step {step}: part found in {len(self._sightings)} of {len(self.photos)} photos, {trusted} trusted.")

    def stream(self, size: int, real: int | None = None, pairs: int = 0) -> Batches:
        """Batches of `size` labelled and `real` unlabelled images, as many by default, for the present stretch."""
        dataset, rank, ranks = self.dataset, self._trainer.global_rank, self._trainer.world_size
        return Batches(
            dataset,
            own_frames(dataset.shard_starts, self._training_frames, dataset.appearances, rank, ranks),
            self._scene.view,
            self.augment,
            self._mix,
            size,
            size if real is None else real,
            pairs,
            self.curriculum,
            self._trainer.max_steps,
            self.seed,
            rank,
            None if self.inputs == "rgb" else self.depth_noise,
        )

    def train_dataloader(self) -> DataLoader:
        trainer, config = self._trainer, self.photo_config
        if not self.mixes_photos:
            config = replace(config, pseudo_label_rounds=[], background_prob=0, occluder_prob=0, hard_negative_prob=0)
        step = max(trainer.global_step, self._resumed_at)
        surveys = [round(share * trainer.max_steps) for share in config.pseudo_label_rounds] if self.real else []
        # A resumed run may have another length, and so have jumped over its first survey.
        overdue = self.surveyed_at < 0 and any(due < step for due in surveys)
        if overdue or (step in surveys and step > self.surveyed_at):
            self._survey(step)
        waiting = config.source_only_warm_up and surveys and self.surveyed_at < 0
        if self.photos_from is None and not waiting and (self.real or self.labelled):
            self.photos_from = step
        real = ([], [], []) if waiting else (self.photos, self._sightings, self._labelled_views)
        self._mix = Mix(config, self.dataset.mesh, self.input_spec, *real)
        methods = trainer.lightning_module.active_methods
        unlabelled = self.real_batch_size * any(method.aligns for method in methods)
        pairs = max(1, self.batch_size // 6) * any(method.uses_pairs for method in methods)
        end = min([later for later in surveys if later > step], default=trainer.max_steps)
        batches = BatchStream(self.stream(self.batch_size, unlabelled, pairs), range(step, end))
        return DataLoader(batches, batch_size=None, num_workers=self.workers)

    def val_dataloader(self) -> DataLoader:
        held_out = range(self._training_frames, len(self.dataset))
        frames = [training_view(self.dataset, index, self._scene.view, [8, index]) for index in held_out]
        samples: Any = [plain_sample(frame, self.dataset.parts) for frame in frames]
        for sample, frame in zip(samples, frames, strict=True) if self.inputs != "rgb" else ():
            sample |= depth_sample(frame, frame.depth, np.eye(2, 3), self.input_spec.size)
        return DataLoader(samples, batch_size=32)

    def test_dataloader(self) -> Any:
        if self.test is None:
            raise UserError("data.test is not set. Give a labelled BOP scene with --data.test.")
        scene = find_scene(self.test)
        targets = read_targets(scene)
        images: Any = [(image, targets.get(image.image_id, [])) for image in read_scene_images(scene)]
        return DataLoader(images, batch_size=None, collate_fn=tuple)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch if self._trainer.testing else super().transfer_batch_to_device(batch, device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        sightings = [
            (
                seen.photo,
                torch.tensor(seen.camera_from_part),
                seen.confidence,
                *map(torch.tensor, (seen.mask, seen.decoys)),
            )
            for seen in self._sightings
        ]
        position = {"step": self._trainer.global_step, "surveyed_at": self.surveyed_at, "photos_from": self.photos_from}
        return position | {"sightings": sightings, "photos": self.photos_checksum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_at, self.surveyed_at = state_dict["step"], state_dict["surveyed_at"]
        self.photos_from = state_dict["photos_from"]
        if state_dict["photos"] != self.photos_checksum:
            say("The photos have changed since the checkpoint, so the poses found in them are dropped.")
            return
        self._sightings = [
            PseudoLabel(photo, pose.numpy(), confidence, mask.numpy(), decoys.numpy())
            for photo, pose, confidence, mask, decoys in state_dict["sightings"]
        ]
