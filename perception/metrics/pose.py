"""Pose errors and recalls, as the BOP benchmark defines them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from perception.formats.bop import MIN_VISIBLE_FRACTION, Target
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth

_ADD_LIMIT = 0.1
_MSSD_LIMITS = np.linspace(0.05, 0.5, 10)
_MSPD_LIMITS = np.linspace(5, 50, 10)
_DEPTH_LENIENCY = (1, 1, 0.3)  # One camera judges distance worst.


@dataclass(frozen=True)
class PoseErrors:
    add: float
    """Mean vertex distance in diameters; to the nearest vertex (ADD-S) for a symmetric part."""
    mssd: float
    """Largest vertex distance in diameters, under the best symmetry."""
    mspd: float
    """Largest vertex distance in pixels of an image 640 wide, under the best symmetry."""
    rotation: float
    """Radians, under the best symmetry."""
    translation: float
    """Metres, at the part's centre."""
    silhouette_iou: float


def iou(a: np.ndarray, b: np.ndarray) -> float:
    return float((a & b).sum() / max((a | b).sum(), 1))


def pose_errors(estimate: np.ndarray, truth: np.ndarray, part: Part, camera: Camera) -> PoseErrors:
    """Both poses are `camera_from_part`."""
    estimated, true = transform(estimate, part.vertices), transform(truth, part.vertices)
    symmetric = len(part.symmetries) > 1
    distances = KDTree(estimated).query(true)[0] if symmetric else np.linalg.norm(estimated - true, axis=1)
    pixels = camera.project(estimated)
    surface, image, angles = [], [], []
    for twin in truth @ part.symmetries:
        points = transform(twin, part.vertices)
        surface.append(np.linalg.norm(estimated - points, axis=1).max())
        image.append(np.linalg.norm(pixels - camera.project(points), axis=1).max())
        angles.append(np.arccos(np.clip((np.sum(estimate[:3, :3] * twin[:3, :3]) - 1) / 2, -1, 1)))
    return PoseErrors(
        add=float(distances.mean() / part.diameter),
        mssd=float(min(surface) / part.diameter),
        mspd=float(min(image) * 640 / camera.width),
        rotation=float(min(angles)),
        translation=float(np.linalg.norm(transform(estimate, part.centre) - transform(truth, part.centre))),
        silhouette_iou=iou(draw_depth(part, estimate, camera) > 0, draw_depth(part, truth, camera) > 0),
    )


def countable(labels: Sequence[Target], part: Part) -> list[Target]:
    """The labels of this part with at least a tenth of it in sight."""
    return [
        label
        for label in labels
        if label.object_id == part.object_id and label.visible_fraction >= MIN_VISIBLE_FRACTION
    ]


def other_object(sightings: Sequence[tuple[np.ndarray, Sequence[Target]]], part: Part, wanted: int) -> int | None:
    """The id that most estimates (4, 4) lie on, by their images' labels, unless it is `wanted`."""
    hits: Counter[int] = Counter()
    for estimate, labels in sightings:
        apart = [np.linalg.norm(label.camera_from_part[:3, 3] - estimate[:3, 3]) for label in labels]
        if labels and min(apart) < part.diameter / 2:
            hits[labels[int(np.argmin(apart))].object_id] += 1
    return next((number for number, count in hits.items() if number != wanted and count > len(sightings) / 2), None)


def match_targets(
    estimate: np.ndarray | None, truths: Sequence[np.ndarray], part: Part, camera: Camera
) -> list[PoseErrors | None]:
    """One entry for each of an image's targets. The estimate goes to the nearest; the others are misses."""
    if estimate is None or not truths:
        return [None] * len(truths)
    errors = [pose_errors(estimate, truth, part, camera) for truth in truths]
    best = min(errors, key=lambda error: error.mssd)
    return [error if error is best else None for error in errors]


def pair_up(estimates: Sequence[np.ndarray], truths: Sequence[np.ndarray], part: Part) -> list[int | None]:
    """For each true pose, its estimate's index. Each estimate in turn takes the nearest one that is free and near."""
    centres = np.reshape([transform(truth, part.centre) for truth in truths], (-1, 3))
    paired: list[int | None] = [None] * len(truths)
    for index, estimate in enumerate(estimates):
        gaps = np.linalg.norm((centres - transform(estimate, part.centre)) * _DEPTH_LENIENCY, axis=1) / part.diameter
        free = [at for at in np.argsort(gaps) if paired[at] is None and gaps[at] < _MSSD_LIMITS[-1]]
        if free:
            paired[free[0]] = index
    return paired


def summarise(errors: Sequence[PoseErrors | None]) -> dict[str, Any]:
    """Recalls in percent, in which None is a miss; and medians over the targets that were found."""
    found = [error for error in errors if error is not None]

    def column(name: str) -> np.ndarray:
        return np.array([getattr(error, name) for error in found])

    def recall(name: str, limits: np.ndarray) -> float:
        return float(100 * (column(name)[:, None] < limits).sum() / (len(errors) * len(limits)))

    return {
        "targets": len(errors),
        "found": len(found),
        "add_recall": recall("add", np.array([_ADD_LIMIT])),
        "mssd_recall": recall("mssd", _MSSD_LIMITS),
        "mspd_recall": recall("mspd", _MSPD_LIMITS),
        "median_rotation_deg": float(np.degrees(np.median(column("rotation")))) if found else None,
        "mean_rotation_deg": float(np.degrees(column("rotation").mean())) if found else None,
        "median_translation_m": float(np.median(column("translation"))) if found else None,
        "silhouette_iou": float(column("silhouette_iou").sum() / len(errors)),
    }
