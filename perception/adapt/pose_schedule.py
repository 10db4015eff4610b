"""The adaptation schedule of a pose encoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from perception.adapt.context import PhaseContext
from perception.adapt.cut_paste import CutPaste
from perception.adapt.few_labels import FewLabels
from perception.adapt.labelling_round import label_photos
from perception.adapt.method import Method
from perception.adapt.pseudo_labelling import PseudoLabelling
from perception.adapt.pseudo_labels import PseudoLabel
from perception.adapt.schedule import AdaptationSchedule
from perception.console import say
from perception.data.datamodule import EncoderData
from perception.data.hooks import BatchHook
from perception.data.photos import Photo
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder

_LABELLING_STREAM = 7


class PoseSchedule(AdaptationSchedule):
    _data: EncoderData

    def __init__(
        self, data: EncoderData, listed_methods: Sequence[Method], teacher: PoseEncoder, max_steps: int
    ) -> None:
        config = data.config.photos
        if not data.can_mix_photos:
            config = replace(config, pseudo_label_rounds=[], background_prob=0, occluder_prob=0, hard_negative_prob=0)
        if data.input_spec.crowded:  # Any patch may show a copy that was missed, and would teach that it is background.
            config = replace(config, background_prob=0, occluder_prob=0)
        if data.config.inputs != "rgb":  # A patch of a photo alone has no depth.
            config = replace(config, hard_negative_prob=0)
        if data.config.inputs == "depth":
            config = replace(config, background_prob=0)
        # The order decides whose image takes a place in a batch: the user's labels come before the teacher's.
        methods: list[Method] = [CutPaste(config)]
        if data.config.labelled:
            methods.append(FewLabels(config, data.config.labelled, data.dataset.mesh.part, data.input_spec))
        super().__init__(data, config, [*methods, PseudoLabelling(config), *listed_methods], max_steps)
        self._teacher = teacher

    def _label_photos(self, step: int) -> list[PseudoLabel]:
        photos = self._data.photos
        rng = np.random.default_rng([self._data.config.seed, _LABELLING_STREAM, step])
        estimator = torch_pose_estimator(self._teacher)
        labels = label_photos(estimator, photos, self.pseudo_labels, rng)
        trusted = sum(label.confidence >= self._photo_config.trusted_confidence for label in labels)
        if estimator.reports_all:
            say(f"Step {step}: {len(labels)} instances detected in {len(photos)} photos, {trusted} trusted.")
        else:
            say(f"Step {step}: part detected in {len(labels)} of {len(photos)} photos, {trusted} trusted.")
        if not trusted and self.is_last_round(step):
            say(_no_pseudo_labels_warning(labels, self._photo_config.trusted_confidence))
        return labels

    def _label_from_stored(self, fields: tuple[Any, ...]) -> PseudoLabel:
        return PseudoLabel.from_stored(*fields)

    def _hooks(self, methods: Sequence[Method], photos: Sequence[Photo]) -> list[BatchHook | None]:
        dataset = self._data.dataset
        context = PhaseContext(photos, self.pseudo_labels, dataset.mesh, self._data.input_spec, dataset.parts[1:])
        return [method.batch_hook(context) for method in methods]


def _no_pseudo_labels_warning(labels: Sequence[PseudoLabel], trusted_confidence: float) -> str:
    if labels:
        best = max(label.confidence for label in labels)
        cause = f"the best confidence is {best:.2f}, and data.photos.trusted_confidence is {trusted_confidence:g}"
    else:
        cause = "the part was detected in no photo"
    return (
        f"Warning: training ends without pseudo-labels, since {cause}. "
        "Compare `sim2real preview` with the photos, check the camera file, or train for longer."
    )
