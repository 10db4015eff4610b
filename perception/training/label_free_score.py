"""How good a pose encoder is on the photos, judged without labels."""

from collections.abc import Sequence

import numpy as np

from perception.data.photos import Photo
from perception.geometry.outline import edge_support
from perception.geometry.poses import transform
from perception.geometry.symmetry import lateral_pose_distance
from perception.runtime.pose.estimator import PoseEstimator

# The zoom, and the roll in radians, of crops that are further from the usual ones than those are from each other.
_PERTURBED_CROPS = ((0.85, 0.4), (1.2, -0.4))
_STABILITY_SCALE = 0.06  # Diameters. A pose that moves this far in another crop has a stability of one half.


def photo_score(estimator: PoseEstimator, photo: Photo) -> float:
    """Returns 0 to 1: the geometric mean of the pose's inlier score, its stability and its support in image edges."""
    estimator = estimator.with_depth(photo.depth)
    estimate = estimator.estimate_pose(photo.rgb, photo.camera, min_confidence=0)
    if estimate is None:
        return 0.0
    stability = _stability(estimator, photo, estimate.camera_from_part)
    support = edge_support(photo.rgb, photo.camera, estimator.part, estimate.camera_from_part)
    return float(np.cbrt(estimate.inlier_score * stability * support))


def photo_scores(estimator: PoseEstimator, photos: Sequence[Photo]) -> np.ndarray:
    """With several parts, a photo's score is their mean. Of several copies, the most confident is scored."""
    by_part = [[photo_score(estimator.for_part(part.object_id), photo) for photo in photos] for part in estimator.parts]
    return np.mean(by_part, axis=0)


def _stability(estimator: PoseEstimator, photo: Photo, camera_from_part: np.ndarray) -> float:
    """Returns 0 to 1: how well the poses from differently zoomed and rolled crops agree with this one."""
    centre = transform(camera_from_part, estimator.part.centre)
    distances = []
    for crop in _PERTURBED_CROPS:
        other = estimator.estimate_from_crops(photo.rgb, photo.camera, centre, [crop])
        if other is None:
            distances.append(np.inf)
        else:
            distances.append(
                lateral_pose_distance(
                    estimator.part, estimator.surface_samples, camera_from_part, other.camera_from_part
                )
            )
    return np.mean(1 / (1 + np.square(np.array(distances) / _STABILITY_SCALE)))
