"""Self-training: the teacher estimates poses in the photos, and the mesh is rendered at them to give dense labels."""

from collections.abc import Sequence

import numpy as np

from perception.adapt.context import PhaseContext
from perception.adapt.learned_texture import LearnedTexture
from perception.adapt.method import Method
from perception.adapt.pseudo_labels import PseudoLabel, labelled_views
from perception.adapt.viewpoint_sampling import ViewpointSampler
from perception.data.config import PhotoConfig
from perception.data.hooks import BatchHook
from perception.data.photos import ENOUGH_PHOTOS, Photo
from perception.data.warps import WarpedFrame, Warper
from perception.formats.bop import Frame
from perception.formats.dataset import Dataset
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator

_MIN_VIEWS_FOR_TEXTURE = 4
_MAX_CENTRED_PROB = 0.9  # Of an unlabelled image being centred on the part. The rest are random patches.
_MIN_NEGATIVE_OFFSET = 0.7  # Diameters across the line of sight. A detection any nearer is the part itself.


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
        part = phase.mesh.part
        trusted = phase.trusted_labels(config.trusted_confidence)
        self._views = [
            labelled_views(phase.photos[label.photo_index], label.camera_from_part, label.mask, part, phase.input_spec)
            for label in trusted
        ]

        self._texture = None
        if phase.mesh.colours is None and config.learned_texture_prob:
            close_views = [views.close for views in self._views if views.close.instances[0].visible.any()]
            if len(close_views) >= _MIN_VIEWS_FOR_TEXTURE:
                self._texture = LearnedTexture(part, close_views)

        self._viewpoints = None
        if len(trusted) >= ENOUGH_PHOTOS and config.unseen_view_prob < 1:
            # Labels that are not trusted count too: they are the viewpoints that most need training.
            poses = [label.camera_from_part for label in phase.pseudo_labels]
            self._viewpoints = ViewpointSampler(part, poses, config.unseen_view_prob)

    def labelled_photo(self, warper: Warper, progress: float, rng: np.random.Generator) -> WarpedFrame | None:
        supply = min(1, len(self._views) / ENOUGH_PHOTOS)  # A few photos must not be shown as often as many.
        if rng.random() < self._config.pseudo_label_prob * supply:
            return warper.warp_photo(self._views, rng)
        return None

    def accepts_render(self, dataset: Dataset, index: int, rng: np.random.Generator) -> bool:
        if self._viewpoints is None:
            return True
        targets = dataset.poses(index)
        if not targets:
            return True
        return rng.random() < self._viewpoints.keep_prob(targets[0].camera_from_part)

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


def label_photos(
    estimator: PoseEstimator, photos: Sequence[Photo], earlier_labels: Sequence[PseudoLabel], rng: np.random.Generator
) -> list[PseudoLabel]:
    """Returns a pseudo-label for each photo in which the part is detected.

    The hard negatives of the earlier labels are kept, or what was learned from them would fade.
    """
    earlier_negatives = {label.photo_index: label.hard_negatives for label in earlier_labels}
    labels = []
    for index, photo in enumerate(photos):
        detections = estimator.detect(photo.rgb, photo.camera)
        estimate = estimator.finalize(photo.rgb, photo.camera, detections)
        if estimate is None:
            continue
        centre = transform(estimate.camera_from_part, estimator.part.centre)
        (maps,) = estimator.run_network(photo.rgb, photo.camera, [estimator.crop_view(centre)])
        other_detections = detections[1:] + _detect_in_random_window(estimator, photo, rng)
        negatives = _hard_negatives(other_detections, centre, estimator.part, photo.camera)
        if index in earlier_negatives:
            negatives = np.concatenate([earlier_negatives[index], negatives])
        labels.append(PseudoLabel(index, estimate.camera_from_part, estimate.confidence, maps.mask, negatives))
    return labels


def _detect_in_random_window(estimator: PoseEstimator, photo: Photo, rng: np.random.Generator) -> list[Estimate]:
    """Searches a random half-size crop for false positives that the real part suppresses in the full image."""
    height = photo.camera.height // 2
    width = photo.camera.width // 2
    if min(height, width) < estimator.input_spec.size:
        return []
    top, left = rng.integers((height + 1, width + 1)).tolist()
    window = photo.rgb[top : top + height, left : left + width]
    return estimator.detect(window, photo.camera.window(left, top, width, height))


def _hard_negatives(detections: Sequence[Estimate], part_centre: np.ndarray, part: Part, camera: Camera) -> np.ndarray:
    """Returns (N, 4), as in `PseudoLabel`, for the detections that are not the part at `part_centre` (3,) again."""
    rows = []
    for detection in detections:
        centre = transform(detection.camera_from_part, part.centre)
        centre_at_part_depth = centre * part_centre[2] / centre[2]
        if np.linalg.norm(centre_at_part_depth - part_centre) > _MIN_NEGATIVE_OFFSET * part.diameter:
            x, y = camera.project(centre)
            apparent_diameter = camera.fx * part.diameter / centre[2]
            rows.append([x, y, apparent_diameter, detection.confidence])
    return np.reshape(rows, (-1, 4))
