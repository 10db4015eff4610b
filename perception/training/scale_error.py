"""Measures the scale error between a mesh and the real part, from unlabelled photos that have depth.

One colour image gives distance only through the part's size. So if the real part is 3% larger than its mesh, every pose
from colour is 3% too near, and still fits the image.
"""

from collections.abc import Sequence

import numpy as np

from perception.console import quiet, say
from perception.data.photos import Photo
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.runtime.pose.estimator import PoseEstimator

_MIN_CONFIDENCE = 0.4
_MIN_RATIOS = 5
_SIGNIFICANT_STANDARD_ERRORS = 2.0
_STANDARD_ERROR_PER_MAD = 1.86  # Of the median of one normally distributed sample: 1.4826 * 1.2533.


def measure_distance_scales(estimator: PoseEstimator, photos: Sequence[Photo]) -> tuple[float, ...]:
    """Returns `EstimatorSettings.distance_scales`, for an estimator that has none yet. All the photos have depth."""
    ratios: dict[int, list[float]] = {part.object_id: [] for part in estimator.parts}
    conflicts = []
    for photo in photos:
        for estimate in estimator.estimate_reported(photo.rgb, photo.camera, _MIN_CONFIDENCE, None, None).estimates:
            part_estimator = estimator.for_part(estimate.object_id)
            part = part_estimator.part
            with quiet():  # Early in training, a few conflicts come from poor poses.
                with_depth = part_estimator.with_depth(photo.depth).refine(photo.rgb, estimate)
            if with_depth.used_depth:
                ratio = _distance(with_depth.camera_from_part, part) / _distance(estimate.camera_from_part, part)
                ratios[part.object_id].append(ratio)
            elif with_depth.depth_conflict:
                conflicts.append(with_depth.depth_conflict)
    if len(conflicts) > sum(map(len, ratios.values())):
        say(f"Warning: the mesh's scale is not checked, as most depth disagrees with its photo. {conflicts[0]}")
        return ()

    scales = []
    for object_id, part_ratios in ratios.items():
        scale = significant_median(np.array(part_ratios))
        scales.append(scale)
        if scale != 1:
            say(f"Part {object_id}: depth gives {scale:.3f} times the distance from colour ({len(part_ratios)} views).")
    return tuple(scales)


def significant_median(ratios: np.ndarray) -> float:
    """The median, or 1 if there are too few ratios or it is within their noise of 1."""
    if len(ratios) < _MIN_RATIOS:
        return 1.0
    median = float(np.median(ratios))
    standard_error = _STANDARD_ERROR_PER_MAD * np.median(np.abs(ratios - median)) / np.sqrt(len(ratios))
    return median if abs(median - 1) > _SIGNIFICANT_STANDARD_ERRORS * standard_error else 1.0


def _distance(camera_from_part: np.ndarray, part: Part) -> float:
    return float(np.linalg.norm(transform(camera_from_part, part.centre)))
