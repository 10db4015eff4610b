"""The adaptation schedule of a visuomotor encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perception.adapt.context import FramePhaseContext, LabellingRound
from perception.adapt.frame_pseudo_labelling import FramePseudoLabelling
from perception.adapt.frame_pseudo_labels import FramePseudoLabel, label_frames
from perception.adapt.method import Method
from perception.adapt.real_backgrounds import RealBackgrounds
from perception.adapt.schedule import AdaptationSchedule
from perception.console import say
from perception.data.frame_datamodule import FrameData
from perception.data.frame_photos import FramePhoto
from perception.data.hooks import FrameHook
from perception.encoder.visuomotor import VisuomotorEncoder


class FrameSchedule(AdaptationSchedule):
    _data: FrameData

    def __init__(
        self,
        data: FrameData,
        listed_methods: Sequence[Method],
        teacher: VisuomotorEncoder,
        max_steps: int,
        folder: Path,
    ) -> None:
        config = data.config.photos
        methods = [RealBackgrounds(config), FramePseudoLabelling(config), *listed_methods]
        super().__init__(data, config, methods, max_steps)
        self._teacher = teacher
        self._folder = folder

    def _label_photos(self, step: int) -> list[FramePseudoLabel]:
        labels = label_frames(self._teacher, self._data.photos)
        if not self._teacher.spec.is_self_supervised:
            trusted = sum(label.confidence >= self._photo_config.trusted_confidence for label in labels)
            say(f"Step {step}: the estimates in {trusted} of {len(labels)} photos are trusted.")
        return labels

    def _label_from_stored(self, fields: tuple[Any, ...]) -> FramePseudoLabel:
        return FramePseudoLabel.from_stored(*fields)

    def _hooks(self, methods: Sequence[Method], photos: Sequence[FramePhoto]) -> list[FrameHook | None]:
        latest = LabellingRound(self._last_round_step, self._teacher, self._data.config, self._folder)
        context = FramePhaseContext(
            photos, self.pseudo_labels, self._teacher.spec, latest if latest.step >= 0 else None
        )
        return [method.frame_hook(context) for method in methods]
