"""Self-training: the teacher estimates poses in the photos, and the mesh is rendered at them to give dense labels."""

import numpy as np

from perception.adapt.context import PhaseContext
from perception.adapt.learned_texture import LearnedTexture
from perception.adapt.method import Method
from perception.adapt.pseudo_labels import labelled_views, silhouette_with_margin
from perception.adapt.viewpoint_sampling import ViewpointSampler
from perception.data.config import PhotoConfig
from perception.data.hooks import BatchHook
from perception.data.photos import ENOUGH_PHOTOS, Photo
from perception.data.warps import PhotoViews, WarpedFrame, Warper
from perception.formats.bop import Frame
from perception.formats.dataset import Dataset

_MIN_VIEWS_FOR_TEXTURE = 4
_MAX_CENTRED_PROB = 0.9  # Of an unlabelled image being centred on the part. The rest are random patches.


class PseudoLabelling(Method):
    """Trains on the photos with the teacher's labels, which also choose the renders' viewpoints and texture."""

    uses_photos = False  # With no labels yet, it leaves the batches to the renders.
    aligns = False

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        self._config = config

    def batch_hook(self, phase: PhaseContext) -> BatchHook:
        return _PseudoLabelHook(self._config, phase)


class _PseudoLabelHook(BatchHook):
    def __init__(self, config: PhotoConfig, phase: PhaseContext) -> None:
        self._config = config
        trusted = phase.trusted_labels(config.trusted_confidence)
        self._views = []
        for photo_index in dict.fromkeys(label.photo_index for label in trusted):
            self._views += _trusted_views(photo_index, phase, config.trusted_confidence)

        self._texture = None
        if phase.has_one_instance and phase.mesh.colours is None and config.learned_texture_prob:
            close_views = [views.close for views in self._views if views.close.instances[0].visible.any()]
            if len(close_views) >= _MIN_VIEWS_FOR_TEXTURE:
                self._texture = LearnedTexture(phase.mesh.part, close_views)

        self._viewpoints: dict[int, ViewpointSampler] = {}
        """By object id. A pile shows every viewpoint, and has none."""
        if config.unseen_view_prob < 1 and not phase.input_spec.crowded:
            for index, part in enumerate(phase.parts):
                # Labels that are not trusted count too: they are the viewpoints that most need training.
                poses = [label.camera_from_part for label in phase.pseudo_labels if label.part_index == index]
                if len(poses) >= ENOUGH_PHOTOS:
                    self._viewpoints[part.object_id] = ViewpointSampler(part, poses, config.unseen_view_prob)

    def labelled_photo(self, warper: Warper, progress: float, rng: np.random.Generator) -> WarpedFrame | None:
        supply = min(1, len(self._views) / ENOUGH_PHOTOS)  # A few photos must not be shown as often as many.
        if rng.random() < self._config.pseudo_label_prob * supply:
            return warper.warp_photo(self._views, rng)
        return None

    def accepts_render(self, dataset: Dataset, index: int, rng: np.random.Generator) -> bool:
        if not self._viewpoints:
            return True
        targets = dataset.poses(index)
        if not targets or targets[0].object_id not in self._viewpoints:
            return True
        return rng.random() < self._viewpoints[targets[0].object_id].keep_prob(targets[0].camera_from_part)

    def edit_render(self, frame: Frame, rng: np.random.Generator) -> Frame:
        if self._texture is not None and rng.random() < self._config.learned_texture_prob:
            return self._texture.apply(frame, rng)
        return frame

    def unlabelled_image(self, warper: Warper, photo: Photo, rng: np.random.Generator) -> np.ndarray | None:
        """Centres most unlabelled images on the part, as the renders are."""
        is_already_a_crop = min(photo.rgb.shape[:2]) <= warper.size
        if is_already_a_crop:
            return None
        if rng.random() < min(_MAX_CENTRED_PROB, len(self._views) / ENOUGH_PHOTOS):
            frame, image_from_frame = warper.warp_photo(self._views, rng)
            return warper.cut(frame.rgb, image_from_frame)
        return None


def _trusted_views(photo_index: int, phase: PhaseContext, trusted_confidence: float) -> list[PhotoViews]:
    """Each view is labelled with one instance. Whatever may be another is left out of the loss."""
    photo = phase.photos[photo_index]
    labels = phase.labels_in(photo_index)
    is_pile = phase.input_spec.crowded
    # A missed part is told by its class. A missed copy cannot be, so in a pile all but the instance is ignored.
    unlabelled_parts = frozenset() if is_pile else phase.unlabelled_parts(photo_index, trusted_confidence)
    silhouettes = []
    if not phase.has_one_instance:
        silhouettes = [silhouette_with_margin(photo, label, phase.parts) for label in labels]
    instance_counts = np.sum(silhouettes, axis=0)

    views = []
    for index, label in enumerate(labels):
        if label.confidence < trusted_confidence:
            continue
        ignored = None
        if silhouettes:
            own = silhouettes[index]
            has_another_instance = instance_counts > own
            ignored = has_another_instance | ~own if is_pile else has_another_instance
        part = phase.parts[label.part_index]
        views.append(
            labelled_views(photo, label.camera_from_part, label.mask, part, phase.input_spec, ignored, unlabelled_parts)
        )
    return views
