"""Scores an encoder that reports every instance in an image, on a labelled BOP scene."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.masks import mask_score, read_mask
from perception.evaluate.overlay import overlay_all
from perception.evaluate.results import SceneScores
from perception.evaluate.standard_scores import StandardScores
from perception.formats.bop import Target, read_scene_images, read_targets
from perception.formats.depth import DepthReader
from perception.formats.images import write_image
from perception.geometry.part import Part
from perception.metrics.pose import PoseErrors, iou, match_instances, pose_errors, scored_targets, summarise
from perception.runtime.pose.estimate import Estimate, instance_map
from perception.runtime.pose.estimator import PoseEstimator


def score_instances(
    estimator: PoseEstimator,
    scene: Path,
    overlays: Path | None,
    min_confidence: float,
    plane: Sequence[float] | None,
    depths: DepthReader,
) -> SceneScores:
    """Pools the targets of all the encoder's parts. The arguments are those of `score_scene`."""
    labels_by_image = read_targets(scene)
    images = read_scene_images(scene)
    object_ids = [part.object_id for part in estimator.parts]
    scene_labels = [label for image in images for label in labels_by_image.get(image.image_id, [])]
    require(
        any(scored_targets(scene_labels, part) for part in estimator.parts),
        f"{scene} shows none of the model's objects, {object_ids}. Give a scene that is labelled with those ids.",
    )

    errors: list[PoseErrors | None] = []
    standard_scores = StandardScores()
    mask_ious = []
    foreground_ious = []
    estimate_count = 0
    for image in track(images, "Scoring", len(images)):
        rgb, camera = image.read()
        depth = image.read_depth(depths, rgb)
        estimates = estimator.estimate_poses(rgb, camera, min_confidence, plane, depth)
        foreground = estimator.segment(rgb, camera, depth)
        instances = instance_map(estimates, camera, foreground)
        estimate_count += len(estimates)
        labels = [label for label in labels_by_image.get(image.image_id, []) if label.object_id in object_ids]

        for part in estimator.parts:
            of_this_part = [estimate for estimate in estimates if estimate.object_id == part.object_id]
            standard_scores.add(image.image_id, camera, part, of_this_part, labels)
            for target, index in _match(estimates, scored_targets(labels, part), part):
                if index is None:
                    errors.append(None)
                else:
                    errors.append(pose_errors(estimates[index].camera_from_part, target.camera_from_part, part, camera))
                if target.visible_mask:
                    mask_ious.append(_instance_iou(instances, index, target.visible_mask))

        true_foreground = _true_foreground(labels)
        if true_foreground is not None:
            foreground_ious.append(iou(foreground, true_foreground))
        if overlays:
            picture = overlay_all(rgb, camera, estimator.parts, estimates, instances)
            write_image(overlays / f"{image.image_id:06d}.jpg", picture)

    pose_scores = summarise(errors, standard_scores.correct_counts)
    mask_iou, mask_kind = mask_score(mask_ious, pose_scores["silhouette_iou"])
    return {
        "object_id": object_ids[0],
        "object_ids": object_ids,
        **pose_scores,
        "reported": estimate_count,
        "mask_iou": mask_iou,
        "mask_kind": mask_kind,
        "detection": standard_scores.detection_scores(),
        "fitted_to_depth": standard_scores.fitted_to_depth,
        "foreground_iou": float(np.mean(foreground_ious)) if foreground_ious else None,
    }


def _match(estimates: Sequence[Estimate], targets: Sequence[Target], part: Part) -> list[tuple[Target, int | None]]:
    """Pairs each of one part's targets with the index of the estimate that lies on it, or with None.

    This gives the median errors and the masks' IoU. The recalls have their own matching.
    """
    indices = [index for index, estimate in enumerate(estimates) if estimate.object_id == part.object_id]
    # As in BOP, only as many estimates count as there are targets.
    indices = indices[: len(targets)]
    estimated_poses = [estimates[index].camera_from_part for index in indices]
    true_poses = [target.camera_from_part for target in targets]
    matches = match_instances(estimated_poses, true_poses, part)
    return [(target, None if match is None else indices[match]) for target, match in zip(targets, matches, strict=True)]


def _instance_iou(instances: np.ndarray, estimate_index: int | None, true_mask: Path) -> float:
    """`instances` (H, W) numbers the estimates from 1. A missed target scores 0."""
    if estimate_index is None:
        return 0.0
    return iou(instances == estimate_index + 1, read_mask(true_mask))


def _true_foreground(labels: Sequence[Target]) -> np.ndarray | None:
    """The union (H, W) of the labels' visible masks, or None if there are no labels or one lacks its mask."""
    paths = [label.visible_mask for label in labels if label.visible_mask]
    if not labels or len(paths) < len(labels):
        return None
    return np.any([read_mask(path) for path in paths], axis=0)
