"""The data module of the pose encoder: renders from disk, and photos in memory."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from torch.utils.data import DataLoader

from perception.data.batches import VIEW_STREAM, Batches, training_view
from perception.data.phased import PhasedData
from perception.data.photos import Photo, PhotoSplit, find_camera, load_photos, load_photos_with_depth, split_photos
from perception.data.samples import DEFAULT_FOCAL, Sample, depth_sample, plain_sample
from perception.errors import UserError, require
from perception.formats.bop import Frame, find_scene, read_scene_images, read_targets
from perception.formats.cameras import camera_among
from perception.formats.configs import build
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.depth import depth_files
from perception.runtime.pose.maps import InputSpec
from perception.scene.config import SceneConfig

_MAX_PHOTOS_WITH_DEPTH = 24


class EncoderData(PhasedData):
    """Checkpoints hold its state under the name of this class."""

    resumes_first_release = False
    """That release mixed no photos into a training with depth or several instances, which goes on as it began."""
    trains_instance_masks = True

    def check_inputs(self) -> None:
        config = self.config
        problems = []
        if not is_dataset(config.synthetic):
            problems.append(
                f"{config.synthetic} holds no rendered dataset. "
                f"Make one with `sim2real render --n 20000 --mesh YOUR_MESH --out {config.synthetic}`."
            )
        problems += self._photo_problems()
        require(not problems, "\n".join(problems))
        require(
            self._is_rgb_of_one_instance or not config.labelled,
            "data.labelled needs an RGB encoder of one part. Set it to null.",
        )

    @cached_property
    def dataset(self) -> Dataset:
        dataset = Dataset(self.config.synthetic)
        require(len(dataset) >= 2, f"{self.config.synthetic} has a single frame. Render more, with a larger --n.")
        return dataset

    @property
    def identity(self) -> Mapping[str, object]:
        return self.dataset.manifest.inputs

    @property
    def shard_starts(self) -> np.ndarray:
        return self.dataset.shard_starts

    @property
    def appearances(self) -> int:
        return self.dataset.appearances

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
        """Whether photos can be labelled or pasted."""
        return self._is_rgb_of_one_instance or not self.resumes_first_release

    @property
    def _is_rgb_of_one_instance(self) -> bool:
        return self.config.inputs == "rgb" and not self.input_spec.crowded and len(self.dataset.object_ids) == 1

    @property
    def photos(self) -> list[Photo]:
        return self._photo_split.training

    @property
    def scoring_photos(self) -> list[Photo]:
        return self._photo_split.scoring

    @cached_property
    def photos_with_depth(self) -> list[Photo]:
        """For an encoder of colour: some photos that have depth, on which the mesh's scale is checked."""
        config = self.config
        if config.real is None or config.inputs != "rgb":
            return []
        return load_photos_with_depth(config.real, config.camera or camera_among(config.real), _MAX_PHOTOS_WITH_DEPTH)

    def batches(self, num_labelled: int, num_unlabelled: int, num_pairs: int = 0) -> Batches:
        trainer = self._attached_trainer
        return Batches(
            dataset=self.dataset,
            frames=self._frames_of_this_rank,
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
            has_instance_masks=self.trains_instance_masks,
            photo_focal=self.photos[0].camera.fx if self.photos else DEFAULT_FOCAL,
        )

    def test_dataloader(self) -> DataLoader:
        """Yields each image of `data.test` with its targets."""
        if self.config.test is None:
            raise UserError("data.test is not set. Give a labelled BOP scene with --data.test.")
        scene = find_scene(self.config.test)
        targets = read_targets(scene)
        images = [(image, targets.get(image.image_id, [])) for image in read_scene_images(scene)]
        return DataLoader(images, batch_size=None, collate_fn=tuple)  # type: ignore[arg-type]

    @cached_property
    def _scene(self) -> SceneConfig:
        return build(SceneConfig, self.dataset.manifest.config["scene"], str(self.config.synthetic))

    @cached_property
    def _photo_split(self) -> PhotoSplit[Photo]:
        config = self.config
        if config.real is None:
            return PhotoSplit([], [])
        camera_file = config.camera or camera_among(config.real) or config.real / "camera.json"
        depths = depth_files(config.inputs, camera_file)
        photos = load_photos(config.real, find_camera(config.real, config.camera), config.photos.max_photos, depths)
        return split_photos(photos) if self.can_mix_photos else PhotoSplit(photos, [])

    def validation_frames(self) -> list[Frame]:
        """The renders that are never trained on."""
        return [self._validation_frame(index) for index in range(self.num_training_frames, len(self.dataset))]

    def _validation_frame(self, index: int) -> Frame:
        return training_view(self.dataset, index, self._scene.view, [VIEW_STREAM, index])

    def _validation_sample(self, index: int) -> Sample:
        frame = self._validation_frame(index)
        sample = plain_sample(frame, self.dataset.parts)
        if self.config.inputs != "rgb":
            sample |= depth_sample(frame, frame.depth, np.eye(2, 3), self.input_spec.size)
        return sample
