"""Scores an encoder that reports every instance, on a labelled BOP scene."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.overlay import overlay_all
from perception.formats.bop import Target, read_scene_images, read_targets
from perception.formats.images import read_image, write_image
from perception.metrics.pose import PoseErrors, countable, iou, pair_up, pose_errors, summarise
from perception.runtime.pose.estimate import instance_map
from perception.runtime.pose.estimator import PoseEstimator


def _visible(target: Target) -> np.ndarray:
    assert target.visible_mask
    return read_image(target.visible_mask)[..., 0] > 0


def score_instances(
    estimator: PoseEstimator, scene: Path, overlays: Path | None, min_confidence: float, plane: Sequence[float] | None
) -> dict[str, Any]:
    labels, images, ids = read_targets(scene), read_scene_images(scene), [part.object_id for part in estimator.parts]
    require(
        any(countable(labels.get(image.image_id, []), part) for image in images for part in estimator.parts),
        f"{scene} shows none of the model's objects, {ids}. Give a scene that is labelled with those ids.",
    )
    errors: list[PoseErrors | None] = []
    overlaps, foregrounds, reported = [], [], 0
    for image in track(images, "Scoring", len(images)):
        rgb, camera = image.read()
        depth = image.read_depth(estimator.input_spec.inputs, rgb)
        estimates = estimator.estimate_poses(rgb, camera, min_confidence, plane, depth)
        foreground = estimator.segment(rgb, camera, depth)
        segments = instance_map(estimates, camera, foreground)
        own = [target for target in labels.get(image.image_id, []) if target.object_id in ids]
        reported += len(estimates)
        for part in estimator.parts:
            targets = countable(own, part)
            # As in BOP, only as many estimates count as there are targets.
            numbers = [at for at, it in enumerate(estimates) if it.object_id == part.object_id][: len(targets)]
            poses = [estimates[at].camera_from_part for at in numbers]
            for target, at in zip(targets, pair_up(poses, [it.camera_from_part for it in targets], part), strict=True):
                errors.append(None if at is None else pose_errors(poses[at], target.camera_from_part, part, camera))
                if target.visible_mask:
                    overlaps.append(0.0 if at is None else iou(segments == numbers[at] + 1, _visible(target)))
        if own and all(target.visible_mask for target in own):
            foregrounds.append(iou(foreground, np.any([_visible(target) for target in own], axis=0)))
        if overlays:
            write_image(
                overlays / f"{image.image_id:06d}.jpg", overlay_all(rgb, camera, estimator.parts, estimates, segments)
            )
    scores = summarise(errors)
    return {
        "object_id": ids[0],
        "object_ids": ids,
        **scores,
        "reported": reported,
        "mask_iou": float(np.mean(overlaps)) if overlaps else scores["silhouette_iou"],
        "mask_kind": "visible" if overlaps else "silhouette",
        "foreground_iou": float(np.mean(foregrounds)) if foregrounds else None,
    }
