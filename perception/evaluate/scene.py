"""Scores an encoder on a labelled BOP scene."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.multi_instance import score_instances
from perception.evaluate.overlay import check_overlay_folder, overlay
from perception.formats.bop import find_scene, read_scene_images, read_targets
from perception.formats.images import read_image, write_image
from perception.metrics.pose import PoseErrors, countable, iou, match_targets, other_object, summarise
from perception.runtime.pose.estimator import MIN_CONFIDENCE, PoseEstimator


def score_scene(
    estimator: PoseEstimator,
    folder: Path,
    overlays: Path | None = None,
    min_confidence: float = MIN_CONFIDENCE,
    object_id: int | None = None,
    plane: Sequence[float] | None = None,
) -> dict[str, Any]:
    scene = find_scene(folder)
    check_overlay_folder(overlays, scene / "rgb")
    if estimator.reports_all:
        require(
            object_id is None, "--object-id is for a model of one part. This one's ids are those it was rendered with."
        )
        return score_instances(estimator, scene, overlays, min_confidence, plane)
    part = estimator.part if object_id is None else replace(estimator.part, object_id=object_id)
    labels, images = read_targets(scene), read_scene_images(scene)
    targets = {image.image_id: countable(labels.get(image.image_id, []), part) for image in images}
    present = sorted({target.object_id for listed in labels.values() for target in listed})
    require(
        any(targets.values()),
        f"{scene} shows objects {present}, and the model is for object {part.object_id}. Choose with --object-id.",
    )
    errors: list[PoseErrors | None] = []
    overlaps, sightings = [], []
    for image in track(images, "Scoring", len(images)):
        rgb, camera = image.read()
        estimate = estimator.estimate_pose(
            rgb, camera, min_confidence, plane, image.read_depth(estimator.input_spec.inputs, rgb)
        )
        truths = [target.camera_from_part for target in targets[image.image_id]]
        matched = match_targets(estimate.camera_from_part if estimate else None, truths, part, camera)
        errors += matched
        sightings += [(estimate.camera_from_part, labels.get(image.image_id, []))] if estimate else []
        for target, error in zip(targets[image.image_id], matched, strict=True):
            if target.visible_mask:
                truth = read_image(target.visible_mask)[..., 0] > 0
                overlaps.append(iou(estimate.mask, truth) if estimate and error else 0.0)
        if overlays:
            write_image(overlays / f"{image.image_id:06d}.jpg", overlay(rgb, camera, part, estimate, truths))
    scores = summarise(errors)
    # Many scenes store no masks. The outline of the posed mesh is then the only mask there is to compare.
    masks = {"mask_iou": float(np.mean(overlaps)), "mask_kind": "visible"} if overlaps else {}
    return {
        "object_id": part.object_id,
        "lies_on_object": other_object(sightings, part, part.object_id),
        **scores,
        "mask_iou": scores["silhouette_iou"],
        "mask_kind": "silhouette",
    } | masks
