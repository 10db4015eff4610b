"""The calibrated confidence of a pose: a logistic regression on how well the pose explains the network's outputs."""

from collections.abc import Sequence

import cv2
import numpy as np

from perception.geometry.poses import transform
from perception.runtime.pose.estimate import Estimate

UNCALIBRATED_WEIGHTS = (2.0, 2.0, 2.0, 1.0)
"""What a calibration starts from, and stays near if it has few examples."""

_FLOOR = 0.02  # Keeps the logarithms finite.


def pose_evidence(estimate: Estimate, surface_samples: np.ndarray) -> np.ndarray:
    """Returns the regression's inputs (4,) for an estimate with instance masks. Each is higher for a better pose.

    They are a constant, and the logarithms of the inlier score, and of the mean of the amodal and of the visible mask
    at the posed `surface_samples` (P, 3).
    """
    correspondences = estimate.correspondences
    assert correspondences.amodal_mask is not None
    pixels = estimate.view.project(transform(estimate.camera_from_part, surface_samples)).astype(np.float32)
    values = [estimate.inlier_score]
    for mask in (correspondences.amodal_mask, correspondences.mask):
        values.append(float(cv2.remap(mask.astype(np.float32), pixels[None], None, cv2.INTER_LINEAR).mean()))
    return np.append(1.0, np.log(np.array(values) + _FLOOR))


def calibrated_confidence(weights: Sequence[float], evidence: np.ndarray) -> float:
    return float(1 / (1 + np.exp(-evidence @ weights)))
