"""COCO's mean average precision of boxes or masks, as BOP's 2D detection and segmentation tasks measure it."""

import io
from contextlib import redirect_stdout
from typing import Any, Literal

import numpy as np

from perception.formats.bop import MIN_VISIBLE_FRACTION, Target, bounding_box

_IGNORED_AREA = -1  # COCO's evaluation ignores a label whose area is out of range, and any detection that matches it.


class AveragePrecision:
    """Collects labels and detections, as (H, W) bool masks. For the `kind` "bbox", it compares their boxes."""

    def __init__(self, kind: Literal["bbox", "segm"]) -> None:
        self._kind = kind
        self._images: dict[int, dict[str, int]] = {}
        self._labels: list[dict[str, Any]] = []
        self._detections: list[dict[str, Any]] = []

    def add_label(self, image_id: int, label: Target, mask: np.ndarray) -> None:
        record = self._record(image_id, label.object_id, mask, len(self._labels) + 1)
        if label.visible_fraction < MIN_VISIBLE_FRACTION or not mask.any():
            record["area"] = _IGNORED_AREA
        self._labels.append(record)

    def add_detection(self, image_id: int, object_id: int, confidence: float, mask: np.ndarray) -> None:
        record = self._record(image_id, object_id, mask, len(self._detections) + 1)
        self._detections.append(record | {"score": confidence})

    def percent(self) -> float:
        """The mean over the objects, and over IoU thresholds from 0.5 to 0.95."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def dataset(annotations: list[dict[str, Any]]) -> COCO:
            coco = COCO()
            categories = [{"id": object_id} for object_id in {label["category_id"] for label in self._labels}]
            coco.dataset = {"images": list(self._images.values()), "categories": categories, "annotations": annotations}
            coco.createIndex()
            return coco

        with redirect_stdout(io.StringIO()):
            evaluation = COCOeval(dataset(self._labels), dataset(self._detections), self._kind)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return 100 * max(0.0, float(evaluation.stats[0]))  # It is -1 if every label is ignored.

    def _record(self, image_id: int, object_id: int, mask: np.ndarray, number: int) -> dict[str, Any]:
        from pycocotools.mask import encode

        height, width = mask.shape
        self._images[image_id] = {"id": image_id, "height": height, "width": width}
        return {
            "id": number,
            "image_id": image_id,
            "category_id": object_id,
            "bbox": bounding_box(mask),
            "segmentation": encode(np.asfortranarray(mask, np.uint8)),
            "area": int(mask.sum()),
            "iscrowd": 0,
        }
