"""Pairs estimates with targets, and sums up their errors and recalls. All poses are `camera_from_part` (4, 4)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from perception.formats.bop import MIN_VISIBLE_FRACTION, Target
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth
from perception.geometry.symmetry import symmetric_poses
from perception.metrics.matching import CorrectCounts
from perception.metrics.pose_errors import add_error, mspd_error, mssd_error

_MAX_PAIRING_DISTANCE = 0.5  # Diameters.
_PAIRING_AXIS_WEIGHTS = (1, 1, 0.3)  # Of x, y and z. A single camera measures depth worst.


@dataclass(frozen=True)
class PoseErrors:
    """The errors of one estimated pose against the ground truth."""

    add: float
    """ADD(-S), in diameters. `pose_errors.py` defines this and the next two."""
    mssd: float
    """Diameters."""
    mspd: float
    """Pixels of an image that is 640 wide."""
    rotation: float
    """Radians, under the best symmetry."""
    translation: float
    """Metres, at the part's centre."""
    silhouette_iou: float


class PoseScores(TypedDict):
    """Scores over a set of targets. Recalls are in percent, and count a target without an estimate as a miss."""

    targets: int
    found: int
    """How many of the targets have an estimate. The medians and the mean are over these, and None without any."""
    add_recall: float
    mssd_recall: float
    mspd_recall: float
    median_rotation_deg: float | None
    mean_rotation_deg: float | None
    median_translation_m: float | None
    silhouette_iou: float
    """The mean over all targets, in which a miss counts as 0."""


def iou(a: np.ndarray, b: np.ndarray) -> float:
    """The intersection over union of two boolean masks. It is 0 if both are empty."""
    return float((a & b).sum() / max((a | b).sum(), 1))


def _rotation_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    """The angle between the rotations of two poses, in radians."""
    trace = np.sum(estimate[:3, :3] * truth[:3, :3])
    return np.arccos(np.clip((trace - 1) / 2, -1, 1))


def pose_errors(estimate: np.ndarray, truth: np.ndarray, part: Part, camera: Camera) -> PoseErrors:
    """Compares an estimated pose with the true one."""
    rotation_errors = [
        _rotation_error(estimate, symmetric_truth) for symmetric_truth in symmetric_poses(part, truth, estimate)
    ]
    centre_offset = transform(estimate, part.centre) - transform(truth, part.centre)
    estimated_silhouette = draw_depth(part, estimate, camera) > 0
    true_silhouette = draw_depth(part, truth, camera) > 0
    return PoseErrors(
        add=add_error(estimate, truth, part),
        mssd=mssd_error(estimate, truth, part),
        mspd=mspd_error(estimate, truth, part, camera),
        rotation=float(min(rotation_errors)),
        translation=float(np.linalg.norm(centre_offset)),
        silhouette_iou=iou(estimated_silhouette, true_silhouette),
    )


def scored_targets(labels: Sequence[Target], part: Part) -> list[Target]:
    """Selects the labels that BOP scores: those of this part of which at least a tenth is visible."""
    return [
        label
        for label in labels
        if label.object_id == part.object_id and label.visible_fraction >= MIN_VISIBLE_FRACTION
    ]


def other_object(
    estimates_and_labels: Sequence[tuple[np.ndarray, Sequence[Target]]], part: Part, wanted: int
) -> int | None:
    """Notices that the encoder's part has another object id in the labels than `wanted`.

    Takes each image's estimated pose with all of that image's labels. Returns the id of the other object on which more
    than half of the estimates lie, if there is one.
    """
    hits: Counter[int] = Counter()
    for estimate, labels in estimates_and_labels:
        distances = [np.linalg.norm(label.camera_from_part[:3, 3] - estimate[:3, 3]) for label in labels]
        if labels and min(distances) < part.diameter / 2:
            nearest = labels[int(np.argmin(distances))]
            hits[nearest.object_id] += 1
    for object_id, count in hits.items():
        if object_id != wanted and count > len(estimates_and_labels) / 2:
            return object_id
    return None


def match_targets(
    estimate: np.ndarray | None, truths: Sequence[np.ndarray], part: Part, camera: Camera
) -> list[PoseErrors | None]:
    """Scores an image's one estimate against its true poses, and returns an entry for each of those.

    The estimate is matched to the true pose with the lowest MSSD. The others are misses, and get None.
    """
    if estimate is None or not truths:
        return [None] * len(truths)
    errors = [pose_errors(estimate, truth, part, camera) for truth in truths]
    best = min(errors, key=lambda error: error.mssd)
    return [error if error is best else None for error in errors]


def match_instances(estimates: Sequence[np.ndarray], truths: Sequence[np.ndarray], part: Part) -> list[int | None]:
    """Matches greedily, and returns for each true pose the index of its estimate, or None.

    Each estimate in turn takes the nearest true pose that is still free, if that is within half a diameter.
    """
    true_centres = np.reshape([transform(truth, part.centre) for truth in truths], (-1, 3))
    paired: list[int | None] = [None] * len(truths)
    for estimate_index, estimate in enumerate(estimates):
        offsets = (true_centres - transform(estimate, part.centre)) * _PAIRING_AXIS_WEIGHTS
        distances = np.linalg.norm(offsets, axis=1) / part.diameter
        for truth_index in np.argsort(distances):
            if paired[truth_index] is None and distances[truth_index] < _MAX_PAIRING_DISTANCE:
                paired[truth_index] = estimate_index
                break
    return paired


def summarise(errors: Sequence[PoseErrors | None], correct_counts: Sequence[CorrectCounts]) -> PoseScores:
    """Scores a set of targets, given each one's errors or None for a miss, and the counts of all their images."""
    recalls = CorrectCounts(*(100 * np.sum(correct_counts, axis=0) / len(errors)).tolist())
    found = [error for error in errors if error is not None]
    rotations = np.array([error.rotation for error in found])
    translations = np.array([error.translation for error in found])
    ious = np.array([error.silhouette_iou for error in found])
    return PoseScores(
        targets=len(errors),
        found=len(found),
        add_recall=recalls.add,
        mssd_recall=recalls.mssd,
        mspd_recall=recalls.mspd,
        median_rotation_deg=float(np.degrees(np.median(rotations))) if found else None,
        mean_rotation_deg=float(np.degrees(rotations.mean())) if found else None,
        median_translation_m=float(np.median(translations)) if found else None,
        silhouette_iou=float(ious.sum() / len(errors)),
    )
