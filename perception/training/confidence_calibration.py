"""Calibrates a pose encoder's confidence, with no real labels.

The held-out renders give right and wrong poses. The photos add the false detections of the real scene: in a photo with
one copy of the part, whatever else is detected is wrong.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from perception.adapt.labelling_round import false_detections
from perception.data.photos import Photo
from perception.formats.bop import Frame
from perception.geometry.symmetry import lateral_pose_distance
from perception.runtime.pose.confidence import UNCALIBRATED_WEIGHTS, pose_evidence
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator

_MAX_LATERAL_ERROR = 0.1  # Diameters, of a pose that is right.
_DETECTIONS_PER_RENDER = 2
_MIN_TRUSTED_SCORE = 0.4  # The inlier score from which a photo's best detection is taken to be the part.
_PRIOR_STD = 2.0  # Of each weight about its uncalibrated value.


def calibrate_confidence(
    estimator: PoseEstimator, renders: Sequence[Frame], photos: Sequence[Photo], rng: np.random.Generator
) -> tuple[tuple[float, ...], ...]:
    """Returns `EstimatorSettings.confidence_weights`, for an estimator that has none yet."""
    weights = []
    for part in estimator.parts:
        part_estimator = estimator.for_part(part.object_id)
        examples = [*_render_examples(part_estimator, renders), *_photo_examples(part_estimator, photos, rng)]
        evidence = [pose_evidence(estimate, part_estimator.surface_samples) for estimate, _ in examples]
        is_right = [is_right for _, is_right in examples]
        weights.append(fit_logistic(np.reshape(evidence, (-1, len(UNCALIBRATED_WEIGHTS))), np.array(is_right)))
    return tuple(weights)


def fit_logistic(evidence: np.ndarray, is_right: np.ndarray) -> tuple[float, ...]:
    """Returns the most probable weights for examples (N, F) with outcomes (N,). Better evidence never lowers one."""
    prior = np.array(UNCALIBRATED_WEIGHTS)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = evidence @ weights
        deviations = (weights - prior) / _PRIOR_STD
        loss = (np.logaddexp(0, logits) - is_right * logits).sum() + deviations @ deviations / 2
        return loss, evidence.T @ (expit(logits) - is_right) + deviations / _PRIOR_STD

    bounds = [(None, None)] + [(0, None)] * (len(prior) - 1)
    return tuple(minimize(loss_and_gradient, prior, jac=True, bounds=bounds).x.tolist())


def _render_examples(estimator: PoseEstimator, renders: Sequence[Frame]) -> Iterator[tuple[Estimate, bool]]:
    part = estimator.part
    for frame in renders:
        true_poses = [instance.camera_from_part for instance in frame.instances if instance.object_id == part.object_id]
        depth = None if estimator.input_spec.inputs == "rgb" else frame.depth
        for detection in estimator.with_depth(depth).detect(frame.rgb, frame.camera, _DETECTIONS_PER_RENDER):
            errors = [
                lateral_pose_distance(part, estimator.surface_samples, true_pose, detection.camera_from_part)
                for true_pose in true_poses
            ]
            yield detection, min(errors, default=np.inf) < _MAX_LATERAL_ERROR


def _photo_examples(
    estimator: PoseEstimator, photos: Sequence[Photo], rng: np.random.Generator
) -> Iterator[tuple[Estimate, bool]]:
    if estimator.input_spec.crowded:
        return
    for photo in photos:
        photo_estimator = estimator.with_depth(photo.depth)
        detections = photo_estimator.detect(photo.rgb, photo.camera)
        if detections and detections[0].inlier_score >= _MIN_TRUSTED_SCORE:
            for detection in false_detections(photo_estimator, photo, detections[0], detections[1:], rng):
                yield detection, False
