"""Self-training of a visuomotor encoder: the photos are trained on with the teacher's trusted estimates."""

from collections.abc import Sequence

import numpy as np

from perception.adapt.context import FramePhaseContext
from perception.adapt.frame_pseudo_labels import FramePseudoLabel
from perception.adapt.method import Method
from perception.data.config import PhotoConfig
from perception.data.frame_photos import FramePhoto
from perception.data.frames import LabelledFrame
from perception.data.hooks import FrameHook
from perception.data.photos import ENOUGH_PHOTOS


class FramePseudoLabelling(Method):
    aligns = False

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        self._config = config

    def frame_hook(self, phase: FramePhaseContext) -> FrameHook | None:
        min_confidence = self._config.trusted_confidence
        # The labels are missing until the first round.
        frames = [
            _labelled_photo(photo, label, min_confidence, has_keypoint_state=phase.spec.workcell is not None)
            for photo, label in zip(phase.photos, phase.pseudo_labels, strict=False)
            if label.confidence >= min_confidence or phase.spec.is_self_supervised
        ]
        return LabelledFrames(frames, self._config.pseudo_label_prob) if frames else None


class LabelledFrames(FrameHook):
    """Puts one of `frames` in a render's place, with the probability `prob`."""

    def __init__(self, frames: Sequence[LabelledFrame], prob: float) -> None:
        self._frames = frames
        self._prob = prob * min(1, len(frames) / ENOUGH_PHOTOS)  # A few photos must not be shown as often as many.

    def labelled_photo(self, rng: np.random.Generator) -> LabelledFrame | None:
        if rng.random() < self._prob:
            return self._frames[int(rng.integers(len(self._frames)))]
        return None


def _labelled_photo(
    photo: FramePhoto, label: FramePseudoLabel, min_confidence: float, has_keypoint_state: bool
) -> LabelledFrame:
    """In a workcell only the keypoints are taught, since the confidence says nothing about heights and widths."""
    return LabelledFrame(
        rgb=photo.rgb,
        depth=photo.depth,
        masks=label.full_size_masks(photo.rgb.shape),
        keypoints=label.keypoints,
        is_known=label.keypoint_confidence >= min_confidence,
        labels=np.full_like(label.labels, np.nan) if has_keypoint_state else label.labels,
        is_rendered=False,
    )
