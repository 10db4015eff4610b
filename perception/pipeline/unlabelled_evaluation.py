"""What can be measured without labels: how often the part is detected, and the domain gap to the photos."""

from collections.abc import Sequence

import numpy as np

from perception.console import track
from perception.data.photos import Photo
from perception.evaluate.gap import MIN_IMAGES
from perception.evaluate.overlay import overlay
from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.geometry.drawing import contact_sheet
from perception.geometry.poses import transform
from perception.geometry.views import cut_view
from perception.pipeline.domain_gap import GAP_IMAGES, DomainImages, add_gaps
from perception.pipeline.folder import RunFolder
from perception.report.schema import REAL_CAMERA, SIMULATED_CAMERA, PoseExample, UnlabelledEvaluation
from perception.runtime import Estimate, PoseEstimator

OVERLAY_WIDTH = 560
"""Pixels."""
_LEAST_CONFIDENT_SHOWN = 9
_MOST_CONFIDENT_SHOWN = 3


def evaluate_unlabelled(run: RunFolder, estimator: PoseEstimator, features: str | None = None) -> UnlabelledEvaluation:
    """Also writes the report's pictures. `features` names the network that measures the gap, as `gap` takes it."""
    photos = run.read_photos(run.config.counts.photos or GAP_IMAGES)
    estimates = [
        estimator.estimate_pose(photo.rgb, photo.camera, depth=photo.depth)
        for photo in track(photos, "Estimating poses in the photos", len(photos))
    ]
    images = DomainImages(_rendered_crops(Dataset(run.dataset), estimator), [], [])
    for photo, estimate in zip(photos, estimates, strict=True):
        if estimate:
            images.photos.append(cut_view(photo.rgb, photo.camera, estimate.view))
            images.photo_names.append(photo.name)
    images.write_sheets(run.pictures)

    evaluation: UnlabelledEvaluation = {
        "source": SIMULATED_CAMERA if run.simulated else REAL_CAMERA,
        "count": len(photos),
        "found": len(images.photos),
        "median_confidence": float(np.median(_confidences(estimates))),
        "poses": _draw_poses(run, estimator, photos, estimates),
        "gap": {},
    }
    if estimator.distance_scale != 1:
        evaluation["distance_scale"] = estimator.distance_scale
    has_enough_images = min(len(images.photos), len(images.renders)) >= MIN_IMAGES
    if has_enough_images and estimator.input_spec.inputs == "rgb":
        add_gaps(evaluation, run, images, features)
    return evaluation


def _confidences(estimates: Sequence[Estimate | None]) -> list[float]:
    return [estimate.confidence if estimate else 0.0 for estimate in estimates]


def _rendered_crops(dataset: Dataset, estimator: PoseEstimator) -> list[np.ndarray]:
    """Renders that the part fills as it does a crop. They are taken from the dataset's end, which is held out."""
    part = estimator.part
    min_diameter_px = 0.8 * estimator.input_spec.span * estimator.input_spec.size
    crops = []
    for index in reversed(range(len(dataset))):
        frame = dataset[index]
        if not frame.instances or frame.instances[0].object_id != part.object_id:
            continue
        depth = transform(frame.instances[0].camera_from_part, part.centre)[2]
        if frame.camera.fx * part.diameter / depth > min_diameter_px:
            crops.append(frame.rgb)
        if len(crops) >= GAP_IMAGES:
            break
    return crops


def examples_to_show(confidences: Sequence[float]) -> list[int]:
    """The indices of the least confident photos, and then of the most confident."""
    order = np.argsort(confidences, kind="stable").tolist()
    return order[:_LEAST_CONFIDENT_SHOWN] + order[_LEAST_CONFIDENT_SHOWN:][-_MOST_CONFIDENT_SHOWN:]


def _draw_poses(
    run: RunFolder, estimator: PoseEstimator, photos: Sequence[Photo], estimates: Sequence[Estimate | None]
) -> list[PoseExample]:
    rows: list[PoseExample] = []
    for number, index in enumerate(examples_to_show(_confidences(estimates))):
        photo = photos[index]
        estimate = estimates[index]
        drawn = overlay(photo.rgb, photo.camera, estimator.part, estimate)
        height = OVERLAY_WIDTH * drawn.shape[0] // drawn.shape[1]
        picture = f"pose_{number}.jpg"
        write_image(run.pictures / picture, contact_sheet([drawn], 1, OVERLAY_WIDTH, height))
        rows.append({"name": photo.name, "confidence": estimate.confidence if estimate else None, "picture": picture})
    return rows
