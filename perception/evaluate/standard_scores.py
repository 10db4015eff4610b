"""The scores of a scene that other tools also report: BOP's correct poses, their precision, and COCO's mAP."""

from collections.abc import Sequence

from perception.evaluate.masks import read_mask
from perception.evaluate.results import DetectionScores
from perception.formats.bop import Target
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.raster import draw_depth
from perception.metrics.detection import AveragePrecision
from perception.metrics.matching import CorrectCounts, count_correct, count_correct_by_add
from perception.metrics.pose import scored_targets
from perception.runtime.pose.estimate import Estimate


class StandardScores:
    """Adds up one part in one image at a time."""

    def __init__(self) -> None:
        self.correct_counts: list[CorrectCounts] = []
        self.fitted_to_depth = 0
        self._reported = 0
        self._reported_correctly = 0
        self._boxes = AveragePrecision("bbox")
        self._masks = AveragePrecision("segm")
        self._has_all_masks = True

    def add(
        self, image_id: int, camera: Camera, part: Part, estimates: Sequence[Estimate], labels: Sequence[Target]
    ) -> None:
        """`estimates` are of this part, the most confident first. `labels` are all of the image's."""
        poses = [estimate.camera_from_part for estimate in estimates]
        target_poses = [target.camera_from_part for target in scored_targets(labels, part)]
        self.correct_counts.append(count_correct(poses, target_poses, part, camera))

        # A part that is too hidden to be a target is still rightly reported.
        own_labels = [label for label in labels if label.object_id == part.object_id]
        self.fitted_to_depth += sum(estimate.used_depth for estimate in estimates)
        self._reported += len(estimates)
        self._reported_correctly += count_correct_by_add(poses, [label.camera_from_part for label in own_labels], part)

        for label in own_labels:
            self._boxes.add_label(image_id, label, draw_depth(part, label.camera_from_part, camera) > 0)
            if label.visible_mask:
                self._masks.add_label(image_id, label, read_mask(label.visible_mask))
            else:
                self._has_all_masks = False
        for estimate in estimates:
            silhouette = draw_depth(part, estimate.camera_from_part, camera) > 0
            self._boxes.add_detection(image_id, part.object_id, estimate.confidence, silhouette)
            self._masks.add_detection(image_id, part.object_id, estimate.confidence, estimate.mask)

    def detection_scores(self) -> DetectionScores:
        return {
            "add_precision": 100 * self._reported_correctly / self._reported if self._reported else None,
            "box_map": self._boxes.percent(),
            "mask_map": self._masks.percent() if self._has_all_masks else None,
        }
