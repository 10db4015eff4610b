"""Scores an encoder on a labelled BOP scene."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from perception.console import track
from perception.errors import require
from perception.evaluate.masks import mask_score, read_mask
from perception.evaluate.multi_instance import score_instances
from perception.evaluate.overlay import check_overlay_folder, overlay
from perception.evaluate.results import SceneScores
from perception.evaluate.standard_scores import StandardScores
from perception.formats.bop import find_scene, read_scene_images, read_targets
from perception.formats.depth import DepthReader
from perception.formats.images import write_image
from perception.geometry.part import Part
from perception.metrics.pose import PoseErrors, iou, match_targets, other_object, scored_targets, summarise
from perception.runtime.pose.estimator import MIN_CONFIDENCE, PoseEstimator


def score_scene(
    estimator: PoseEstimator,
    folder: Path,
    overlays: Path | None = None,
    min_confidence: float = MIN_CONFIDENCE,
    object_id: int | None = None,
    plane: Sequence[float] | None = None,
    ignores_depth: bool = False,
) -> SceneScores:
    """Estimates poses in every image of a scene, and computes BOP's recalls and the mask IoU.

    Args:
        estimator: The encoder to score.
        folder: A BOP scene, or a folder that holds exactly one.
        overlays: A folder for the images with their estimates drawn on.
        min_confidence: Estimates below this are not reported.
        object_id: The part's id in the scene's labels, by default the encoder's.
        plane: The table (4,) in the camera frame, in metres. A pose near it is projected onto it.
        ignores_depth: Whether an RGB encoder is scored without the scene's depth images.
    """
    depths = DepthReader(estimator.input_spec.inputs, ignores_depth)
    scene = find_scene(folder)
    check_overlay_folder(overlays, scene / "rgb")
    if estimator.reports_all:
        require(
            object_id is None, "--object-id is for a model of one part. This one's ids are those it was rendered with."
        )
        return score_instances(estimator, scene, overlays, min_confidence, plane, depths)
    part = estimator.part if object_id is None else replace(estimator.part, object_id=object_id)
    return score_single_instance(estimator, part, scene, overlays, min_confidence, plane, depths)


def score_single_instance(
    estimator: PoseEstimator,
    part: Part,
    scene: Path,
    overlays: Path | None,
    min_confidence: float,
    plane: Sequence[float] | None,
    depths: DepthReader,
) -> SceneScores:
    """Scores an encoder that reports at most one pose in an image. Any further copies of the part are misses."""
    labels_by_image = read_targets(scene)
    images = read_scene_images(scene)
    labelled_ids = sorted({label.object_id for labels in labels_by_image.values() for label in labels})
    require(
        any(scored_targets(labels_by_image.get(image.image_id, []), part) for image in images),
        f"{scene} shows objects {labelled_ids}, and the model is for object {part.object_id}. Choose with --object-id.",
    )

    errors: list[PoseErrors | None] = []
    standard_scores = StandardScores()
    mask_ious = []
    estimates_and_labels = []
    for image in track(images, "Scoring", len(images)):
        rgb, camera = image.read()
        depth = image.read_depth(depths, rgb)
        estimate = estimator.estimate_pose(rgb, camera, min_confidence, plane, depth)
        labels = labels_by_image.get(image.image_id, [])
        standard_scores.add(image.image_id, camera, part, [estimate] if estimate else [], labels)
        if estimate:
            estimates_and_labels.append((estimate.camera_from_part, labels))

        targets = scored_targets(labels, part)
        true_poses = [target.camera_from_part for target in targets]
        image_errors = match_targets(estimate.camera_from_part if estimate else None, true_poses, part, camera)
        errors += image_errors
        for target, error in zip(targets, image_errors, strict=True):
            if not target.visible_mask:
                continue
            true_mask = read_mask(target.visible_mask)
            if estimate is None or error is None:
                mask_ious.append(0.0)
            else:
                mask_ious.append(iou(estimate.mask, true_mask))
        if overlays:
            write_image(overlays / f"{image.image_id:06d}.jpg", overlay(rgb, camera, part, estimate, true_poses))

    pose_scores = summarise(errors, standard_scores.correct_counts)
    mask_iou, mask_kind = mask_score(mask_ious, pose_scores["silhouette_iou"])
    return {
        "object_id": part.object_id,
        "lies_on_object": other_object(estimates_and_labels, part, part.object_id),
        **pose_scores,
        "mask_iou": mask_iou,
        "mask_kind": mask_kind,
        "detection": standard_scores.detection_scores(),
        "fitted_to_depth": standard_scores.fitted_to_depth,
    }
