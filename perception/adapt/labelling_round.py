"""A pseudo-labelling round: the teacher estimates poses in the photos, and notes what else it mistook for a part."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perception.adapt.pseudo_labels import PseudoLabel
from perception.data.photos import Photo
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator, PyramidCache

_MIN_NEGATIVE_OFFSET = 0.7  # Diameters across the line of sight. A detection any nearer is the part itself.


def label_photos(
    estimator: PoseEstimator, photos: Sequence[Photo], earlier_labels: Sequence[PseudoLabel], rng: np.random.Generator
) -> list[PseudoLabel]:
    """Returns a pseudo-label for each instance that is detected in the photos.

    The hard negatives of the earlier labels are kept, or what was learned from them would fade.
    """
    earlier_negatives = {(label.photo_index, label.part_index): label.hard_negatives for label in earlier_labels}
    labels = []
    for index, photo in enumerate(photos):
        if estimator.input_spec.crowded:  # Any other detection may be another copy, so there are no hard negatives.
            estimates = estimator.estimate_poses(photo.rgb, photo.camera, depth=photo.depth)
            labels += [_pseudo_label(estimator, index, photo, estimate) for estimate in estimates]
            continue
        photo_labels = _label_one_of_each(estimator, index, photo, rng)
        for label in photo_labels:
            earlier = earlier_negatives.get((index, label.part_index), np.zeros((0, 4)))
            negatives = np.concatenate([earlier, label.hard_negatives])
            others = [other for other in photo_labels if other is not label]
            is_clear = _is_clear_of(negatives, others, estimator.parts, photo.camera)
            labels.append(replace(label, hard_negatives=negatives[is_clear]))
    return labels


def _pseudo_label(estimator: PoseEstimator, photo_index: int, photo: Photo, estimate: Estimate) -> PseudoLabel:
    estimator = estimator.for_part(estimate.object_id).with_depth(photo.depth)
    centre = transform(estimate.camera_from_part, estimator.part.centre)
    (maps,) = estimator.run_on_crops(photo.rgb, photo.camera, [estimator.crop_view(centre)])
    part_index = estimator.parts.index(estimator.part)
    mask = maps.mask if maps.instance_masks is None else maps.instance_masks[0].astype(np.float16)
    return PseudoLabel(photo_index, estimate.camera_from_part, estimate.confidence, mask, part_index=part_index)


def _label_one_of_each(
    estimator: PoseEstimator, photo_index: int, photo: Photo, rng: np.random.Generator
) -> list[PseudoLabel]:
    """Labels each part's most confident detection. Its other detections are its hard negatives."""
    labels = []
    pyramid_cache: PyramidCache = {}
    for part in estimator.parts:
        part_estimator = estimator.for_part(part.object_id).with_depth(photo.depth)
        detections = part_estimator.detect(photo.rgb, photo.camera, pyramid_cache=pyramid_cache)
        estimate = part_estimator.finalize(photo.rgb, photo.camera, detections)
        if estimate is None:
            continue
        wrong = false_detections(part_estimator, photo, estimate, detections[1:], rng)
        negatives = np.reshape([_hard_negative(detection, part, photo.camera) for detection in wrong], (-1, 4))
        labels.append(replace(_pseudo_label(estimator, photo_index, photo, estimate), hard_negatives=negatives))
    return labels


def _is_clear_of(
    negatives: np.ndarray, labels: Sequence[PseudoLabel], parts: Sequence[Part], camera: Camera
) -> np.ndarray:
    """Returns (N,) bool: which hard negatives (N, 4) lie on none of the labelled parts."""
    is_clear = np.ones(len(negatives), bool)
    for label in labels:
        part = parts[label.part_index]
        centre = transform(label.camera_from_part, part.centre)
        apparent_diameter = camera.fx * part.diameter / centre[2]
        is_clear &= np.linalg.norm(negatives[:, :2] - camera.project(centre), axis=1) > apparent_diameter / 2
    return is_clear


def _detect_in_random_window(estimator: PoseEstimator, photo: Photo, rng: np.random.Generator) -> list[Estimate]:
    """Searches a random half-size crop for false positives that the real part suppresses in the full image."""
    height = photo.camera.height // 2
    width = photo.camera.width // 2
    if min(height, width) < estimator.input_spec.size or photo.depth is not None:
        return []
    top, left = rng.integers((height + 1, width + 1)).tolist()
    window = photo.rgb[top : top + height, left : left + width]
    return estimator.detect(window, photo.camera.window(left, top, width, height))


def false_detections(
    estimator: PoseEstimator, photo: Photo, best: Estimate, others: Sequence[Estimate], rng: np.random.Generator
) -> list[Estimate]:
    """Of a photo's other detections, and those in a random window, returns the ones that are not the `best` again."""
    part = estimator.part
    part_centre = transform(best.camera_from_part, part.centre)
    wrong = []
    for detection in [*others, *_detect_in_random_window(estimator, photo, rng)]:
        centre = transform(detection.camera_from_part, part.centre)
        centre_at_part_depth = centre * part_centre[2] / centre[2]
        if np.linalg.norm(centre_at_part_depth - part_centre) > _MIN_NEGATIVE_OFFSET * part.diameter:
            wrong.append(detection)
    return wrong


def _hard_negative(detection: Estimate, part: Part, camera: Camera) -> list[float]:
    """A row of `PseudoLabel.hard_negatives`."""
    centre = transform(detection.camera_from_part, part.centre)
    x, y = camera.project(centre)
    apparent_diameter = camera.fx * part.diameter / centre[2]
    return [x, y, apparent_diameter, detection.confidence]
