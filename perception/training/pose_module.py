"""The Lightning module of the pose encoder: its inputs, losses, validation and test."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perception.adapt.context import Step
from perception.adapt.method import Method
from perception.adapt.pose_schedule import PoseSchedule
from perception.data.augment import to_float
from perception.data.datamodule import EncoderData
from perception.encoder.checkpoint import EncoderBlueprint
from perception.encoder.depth import relief
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder
from perception.encoder.targets import instance_mask_loss
from perception.errors import require
from perception.formats.bop import SceneImage, Target
from perception.formats.checkpoints import read_checkpoint
from perception.formats.depth import DepthReader
from perception.formats.files import fingerprint
from perception.metrics.matching import CorrectCounts, count_correct
from perception.metrics.pose import PoseErrors, match_targets, scored_targets, summarise
from perception.runtime.pose.settings import LAST_VERSION_WITHOUT_INSTANCE_MASKS, EstimatorSettings
from perception.training.confidence_calibration import calibrate_confidence
from perception.training.label_free_score import photo_scores
from perception.training.module import EncoderModule
from perception.training.scale_error import measure_distance_scales

_CALIBRATION_STREAM = 9
_SURFACE_TOLERANCE = 0.05  # Diameters. The validation metric is named after it.
_COLOUR_PER_DIAMETER = 1.3  # In the logged images of surface points.


class PoseModule(EncoderModule[PoseEncoder, EncoderData]):
    """Trains a `PoseEncoder` to predict masks, votes for the part's centre and dense correspondences."""

    def build_encoder(self) -> PoseEncoder:
        encoder = self._open_or_create_encoder()
        self.data.trains_instance_masks = encoder.estimator_settings.has_instance_masks
        return encoder

    def _open_or_create_encoder(self) -> PoseEncoder:
        if self.checkpoint is not None:
            encoder = PoseEncoder.rebuild(self.checkpoint)
            self.data.resumes_first_release = encoder.estimator_settings.version == 1
            inputs = encoder.input_spec.inputs
            require(
                inputs == self.data.config.inputs, f"The checkpoint was trained on {inputs}. Set data.inputs to that."
            )
            return encoder
        if self.config.start_from is not None:
            return self._read_starting_encoder(self.config.start_from)
        rng = np.random.default_rng(self.data.config.seed)
        return PoseEncoder(self.config.network, self.data.dataset.parts, self.data.input_spec, rng)

    def _read_starting_encoder(self, path: Path) -> PoseEncoder:
        encoder = PoseEncoder.rebuild(read_checkpoint(path, "encoder"))
        encoder_meshes = fingerprint(*(part.vertices for part in encoder.parts))
        dataset_meshes = fingerprint(*(part.vertices for part in self.data.dataset.parts))
        require(
            encoder.input_spec == self.data.input_spec and encoder_meshes == dataset_meshes,
            f"{path} is for another mesh, other inputs or other views than {self.data.config.synthetic}. "
            "Give model.start_from an encoder of the same part.",
        )
        # A head that it lacks is not added, since a short fine-tuning could not train one.
        version = max(encoder.estimator_settings.version, LAST_VERSION_WITHOUT_INSTANCE_MASKS)
        encoder.estimator_settings = EstimatorSettings(version)
        return encoder

    def has_transformer(self) -> bool:
        return self.encoder.stem is not None

    def network_input(self, images: Tensor, batch: dict[str, Tensor]) -> Tensor:
        if self.data.config.inputs == "rgb":
            return images
        channels = relief(batch["depth"], batch["focal"])
        if self.data.config.inputs == "rgbd":
            channels = torch.cat([images, channels], dim=1)
        return channels.contiguous(memory_format=torch.channels_last)

    def supervised_losses(self, features: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        losses = super().supervised_losses(features, batch)
        if self.encoder.estimator_settings.has_instance_masks:
            with self.autocast():
                logits = self.encoder.instance_mask_logits(features)
            losses["instance_masks"] = instance_mask_loss(logits.float(), batch)
        return losses

    def build_schedule(self, methods: Sequence[Method]) -> PoseSchedule:
        return PoseSchedule(self.data, methods, self.teacher, self.trainer.max_steps)

    def label_free_scores(self, encoder: PoseEncoder) -> list[float]:
        return photo_scores(torch_pose_estimator(encoder), self.data.scoring_photos).tolist()

    def candidate_blueprint(self, encoder: PoseEncoder) -> EncoderBlueprint:
        """With the scale error that these weights measure. Training itself keeps poses that fit the images."""
        blueprint = encoder.blueprint()
        photos = self.data.photos_with_depth
        if photos:
            scales = measure_distance_scales(torch_pose_estimator(encoder), photos)
            blueprint["estimator"] = replace(encoder.estimator_settings, distance_scales=scales).to_stored()
        return blueprint

    def final_blueprint(self, candidate: dict[str, Any]) -> EncoderBlueprint:
        """With its calibrated confidence. Training itself goes by the inlier score."""
        encoder = PoseEncoder.rebuild(candidate).to(self.device)
        settings = encoder.estimator_settings
        if settings.has_instance_masks and not settings.confidence_weights:
            estimator = torch_pose_estimator(encoder)
            rng = np.random.default_rng([self.data.config.seed, _CALIBRATION_STREAM])
            weights = calibrate_confidence(estimator, self.data.validation_frames(), self.data.scoring_photos, rng)
            encoder.estimator_settings = replace(settings, confidence_weights=weights)
        return encoder.blueprint()

    @torch.no_grad()
    def log_predictions(self, inputs: Tensor, features: Tensor, step: Step) -> None:
        images = inputs[:, -3:]  # The depth channels, if there are any.
        surface, _ = self.encoder.surface(features)
        mask = self.encoder.votes(features).mask_logit.sigmoid()
        predicted = self._surface_as_colours(surface, mask, images.shape[2:])
        truth = self._surface_as_colours(step.batch["surface"], step.batch["on_part"], images.shape[2:])
        count = step.labelled
        step.logger.log_images("labelled: input, output, truth", [images[:count], predicted[:count], truth])
        step.logger.log_images("unlabelled: input, output", [images[count:], predicted[count:]])

    def _surface_as_colours(self, surface: Tensor, mask: Tensor, size: torch.Size) -> Tensor:
        """Turns points (B, h, w, 3) of the atlas into images (B, 3, H, W) that are black outside the mask (B, h, w)."""
        _, points = self.encoder.from_atlas(surface)
        colours = (0.5 + _COLOUR_PER_DIAMETER * points).clamp(0, 1) * mask[..., None]
        return functional.interpolate(colours.permute(0, 3, 1, 2), size)

    def validation_step(self, batch: dict[str, Tensor], _: int) -> None:
        features = self(self.network_input(to_float(batch["image"]), batch)).decoder
        predicted_mask = self.encoder.votes(features).mask_logit > 0
        true_mask = batch["mask"] > 0.5
        on_part = batch["on_part"]
        predicted_points = self.encoder.surface(features[on_part])[0]
        is_close = (predicted_points - batch["surface"][on_part]).norm(dim=-1) < _SURFACE_TOLERANCE
        scores = {
            "val/loss": torch.stack(list(self.supervised_losses(features, batch).values())).sum(),
            "val/mask_iou": (predicted_mask & true_mask).sum() / (predicted_mask | true_mask).sum().clamp(min=1),
            "val/surface_within_5_percent": is_close.sum() / max(len(is_close), 1),
        }
        self.log_dict(scores, batch_size=len(features), sync_dist=True)

    def on_test_start(self) -> None:
        self._estimator = torch_pose_estimator(self.encoder)
        require(
            not self._estimator.reports_all, "`test` scores one part in a frame. Use `export`, and then `evaluate`."
        )
        self._depths = DepthReader(self.data.config.inputs)
        self._pose_errors: list[PoseErrors | None] = []
        self._correct_counts: list[CorrectCounts] = []

    def test_step(self, batch: tuple[SceneImage, list[Target]], _: int) -> None:
        image, targets = batch
        part = self.encoder.part
        true_poses = [target.camera_from_part for target in scored_targets(targets, part)]
        rgb, camera = image.read()
        depth = image.read_depth(self._depths, rgb)
        estimate = self._estimator.estimate_pose(rgb, camera, depth=depth)
        estimated_pose = None if estimate is None else estimate.camera_from_part
        self._pose_errors += match_targets(estimated_pose, true_poses, part, camera)
        estimated_poses = [] if estimated_pose is None else [estimated_pose]
        self._correct_counts.append(count_correct(estimated_poses, true_poses, part, camera))

    def on_test_epoch_end(self) -> None:
        require(
            self._pose_errors,
            f"{self.data.config.test} has no visible object {self.encoder.part.object_id}. Give its scene.",
        )
        scores = summarise(self._pose_errors, self._correct_counts)
        self.log_dict(
            {f"test/{name}": float(value) for name, value in scores.items() if isinstance(value, int | float)}
        )
