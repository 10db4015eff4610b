"""The Lightning module of the visuomotor encoder: its inputs, losses, validation and test."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from perception.adapt.context import Step
from perception.adapt.frame_pseudo_labels import label_frames, predict_photos
from perception.adapt.frame_schedule import FrameSchedule
from perception.adapt.method import Method
from perception.data.augment import to_float
from perception.data.frame_datamodule import FrameData
from perception.encoder.checkpoint import VisuomotorBlueprint
from perception.encoder.loading import is_visuomotor
from perception.encoder.pose import pixel_centres_of
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.encoder.visuomotor_losses import heatmap_targets
from perception.errors import require
from perception.formats.checkpoints import Checkpoint, read_checkpoint
from perception.training.keypoint_sheet import keypoint_sheet
from perception.training.module import EncoderModule

_LOGGED_IMAGES = 8
_CM_PER_METRE = 100


class VisuomotorModule(EncoderModule[VisuomotorEncoder, FrameData]):
    """Trains a `VisuomotorEncoder` to predict keypoints, masks and labels, or to reconstruct if there are none."""

    def build_encoder(self) -> VisuomotorEncoder:
        if self.checkpoint is not None:
            return self._stored_encoder(self.checkpoint, "The checkpoint")
        if self.config.start_from is not None:
            return self._starting_encoder(self.config.start_from)
        encoder = VisuomotorEncoder(self.config.network, self.data.source.spec)
        mean, scale = self.data.label_statistics()
        encoder.label_mean.copy_(torch.from_numpy(mean))
        encoder.label_scale.copy_(torch.from_numpy(scale))
        return encoder

    def _starting_encoder(self, path: Path) -> VisuomotorEncoder:
        """The camera may have been calibrated anew, so the workcell is the dataset's."""
        encoder = self._stored_encoder(read_checkpoint(path, "encoder"), str(path))
        encoder.spec = self.data.source.spec
        return encoder

    def _stored_encoder(self, checkpoint: Checkpoint, name: str) -> VisuomotorEncoder:
        dataset = self.data.config.synthetic
        require(is_visuomotor(checkpoint), f"{name} holds a pose encoder, and {dataset} trains a visuomotor one.")
        encoder = VisuomotorEncoder.rebuild(checkpoint)
        require(
            replace(encoder.spec, workcell=None) == replace(self.data.source.spec, workcell=None),
            f"{name} is for other labels, other inputs or another image size than {dataset}. "
            "Check data.synthetic and data.inputs.",
        )
        return encoder

    def build_method(self, method: Method) -> None:
        super().build_method(method)
        method.build_classes(self.encoder.deep_channels, max(1, self.encoder.num_labelled_keypoints) + 1)

    def build_schedule(self, methods: Sequence[Method]) -> FrameSchedule:
        return FrameSchedule(
            self.data, methods, self.teacher, self.trainer.max_steps, Path(self.trainer.default_root_dir)
        )

    def candidate_blueprint(self, encoder: VisuomotorEncoder) -> VisuomotorBlueprint:
        spec = encoder.spec
        for method in self.schedule.active_methods:
            spec = method.calibrated_spec(spec)
        return {**encoder.blueprint(), "visuomotor": spec.to_stored()}

    def has_transformer(self) -> bool:
        return not self.encoder.pyramid.has_batch_norm

    def network_input(self, images: Tensor, batch: dict[str, Tensor]) -> Tensor:
        inputs = self.encoder.network_input(images, batch.get("depth"))
        return inputs.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def class_weights(self, features: Tensor, step: Step) -> Tensor:
        """The classes are the background and each labelled keypoint, or all the learned keypoints if there is none.

        A small part covers a few of a frame's patches. Aligned with all the others, its features would be matched to
        whatever the real background holds.
        """
        heatmaps = self.encoder.predict(features).log_heatmaps[..., :-1].softmax(dim=2)
        count = self.encoder.num_labelled_keypoints
        if not count:
            attended = heatmaps.mean(dim=1)
            return torch.stack([attended, torch.ones_like(attended)], dim=1).unflatten(2, features.shape[1:3])

        batch = step.batch
        centres = pixel_centres_of(features).flatten(0, 1)
        true_heatmaps = heatmap_targets(batch["keypoints"], centres)
        real_heatmaps = heatmaps[step.labelled :, :count].clone()
        foreground = batch["foreground"].flatten(1)
        # The part is where something has moved, however little the encoder believes so.
        part_heatmap = (real_heatmaps[:, 0] + 1e-12) * foreground
        real_heatmaps[:, 0] = part_heatmap / part_heatmap.sum(dim=1, keepdim=True).clamp(min=1e-20)

        near_keypoints = (real_heatmaps / real_heatmaps.amax(dim=2, keepdim=True).clamp(min=1e-20)).amax(dim=1)
        is_unknown = (foreground == 1).all(dim=1, keepdim=True)
        real_objects = torch.where(is_unknown, near_keypoints, torch.maximum(near_keypoints, foreground.ceil()))
        objects = torch.cat([batch["mask"].flatten(1).ceil(), real_objects])
        # Half of the background's patches are those that look most like the part.
        uniform = _normalized(1 - objects)
        background = uniform + _normalized((heatmaps[:, 0] + 1e-12) * (objects < 0.05))
        weights = torch.cat([torch.cat([true_heatmaps, real_heatmaps]), background[:, None]], dim=1)
        return weights.unflatten(2, features.shape[1:3])

    def label_free_scores(self, encoder: VisuomotorEncoder) -> list[float]:
        return [label.confidence for label in label_frames(encoder, self.data.scoring_photos)]

    @torch.no_grad()
    def log_predictions(self, inputs: Tensor, features: Tensor, step: Step) -> None:
        """Shows the encoder on the step's first labelled images, and the teacher on some of the photos."""
        names = self.encoder.spec.keypoint_names
        count = min(_LOGGED_IMAGES, step.labelled)
        images = inputs[:count, -3:].permute(0, 2, 3, 1).clamp(0, 1).cpu().numpy()
        keypoints = self.encoder.predict(features[:count]).keypoints.cpu().numpy()
        truth = step.batch["keypoints"][:count].cpu().numpy()
        step.logger.log_figure("labelled images", keypoint_sheet(images, keypoints, names, truth))

        photos = self.data.scoring_photos[:_LOGGED_IMAGES]
        if photos:
            pixels = np.stack([photo.rgb for photo in photos])
            keypoints = predict_photos(self.teacher.eval(), photos).keypoints.cpu().numpy()
            step.logger.log_figure("real images", keypoint_sheet(pixels, keypoints, names))

    def validation_step(self, batch: dict[str, Tensor], _: int) -> None:
        features = self(self.network_input(to_float(batch["image"]), batch)).decoder
        prediction = self.encoder.predict(features)
        scores = {"val/loss": torch.stack(list(self.supervised_losses(features, batch).values())).sum()}
        for index, name in enumerate(self.encoder.spec.keypoint_names):
            errors = (prediction.keypoints[:, index] - batch["keypoints"][:, index]).norm(dim=1)
            scores[f"val/{name}_error_px"] = errors.nanmean().nan_to_num()
        label_errors = (prediction.labels * self.encoder.label_scale + self.encoder.label_mean - batch["labels"]).abs()
        for index, name in enumerate(self.encoder.spec.label_names):
            scores[f"val/{name}_error"] = label_errors[:, index].nanmean().nan_to_num()
        self.log_dict(scores, batch_size=len(features), sync_dist=True)

    def on_test_start(self) -> None:
        self._state_errors: list[Tensor] = []

    def test_step(self, batch: dict[str, Tensor], _: int) -> None:
        self._state_errors.append(self.encoder.encode(batch["image"], batch.get("depth")).state - batch["state"])

    def on_test_epoch_end(self) -> None:
        errors = dict(zip(self.encoder.state_names, torch.cat(self._state_errors).T, strict=True))
        errors = {name: values for name, values in errors.items() if not values.isnan().all()}
        scores = {f"test/{name}_error": values.abs().nanmean() for name, values in errors.items()}
        if {"part_x", "part_y", "part_z"} <= errors.keys():
            distances = torch.stack([errors[f"part_{axis}"] for axis in "xyz"]).norm(dim=0)
            scores["test/mean_position_error_cm"] = _CM_PER_METRE * distances.nanmean()
        self.log_dict(scores)


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-20)
