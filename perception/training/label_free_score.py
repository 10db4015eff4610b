"""How good an encoder is on the photos, judged without labels."""

from collections.abc import Sequence

import numpy as np

from perception.data.photos import Photo
from perception.geometry.outline import edge_support
from perception.geometry.poses import transform
from perception.geometry.symmetry import pose_gap
from perception.runtime.pose.estimator import PoseEstimator

# Zoom and roll, further from the usual looks than those are from each other.
_OTHER_LOOKS = ((0.85, 0.4), (1.2, -0.4))
_STEADY = 0.06  # Diameters.


def photo_score(estimator: PoseEstimator, photo: Photo) -> float:
    """0 to 1: the geometric mean of how well the pose agrees with the network, with other views, and with the image."""
    estimate = estimator.estimate_pose(photo.rgb, photo.camera, min_confidence=0)
    if estimate is None:
        return 0.0
    part, pose = estimator.part, estimate.camera_from_part
    others = [
        estimator.estimate_from_crops(photo.rgb, photo.camera, transform(pose, part.centre), [look])
        for look in _OTHER_LOOKS
    ]
    gaps = np.array([pose_gap(part, estimator.probes, pose, it.camera_from_part) if it else np.inf for it in others])
    stability = np.mean(1 / (1 + np.square(gaps / _STEADY)))
    return float(np.cbrt(estimate.confidence * stability * edge_support(photo.rgb, photo.camera, part, pose)))


def photo_scores(estimator: PoseEstimator, photos: Sequence[Photo]) -> np.ndarray:
    return np.array([photo_score(estimator, photo) for photo in photos])
