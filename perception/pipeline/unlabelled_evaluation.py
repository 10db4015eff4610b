"""What can be measured without labels: how often the part is detected, and the domain gap to the photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.console import say, track
from perception.data.photos import Photo
from perception.errors import UserError
from perception.evaluate.features import RESNET, load_extractor
from perception.evaluate.gap import MIN_IMAGES, compare_features, embed_all
from perception.evaluate.overlay import overlay
from perception.evaluate.results import Gap
from perception.formats.dataset import Dataset
from perception.formats.files import read_json
from perception.formats.images import write_figure, write_image
from perception.geometry.drawing import contact_sheet
from perception.geometry.poses import transform
from perception.geometry.views import cut_view
from perception.metrics.transfer import relative_knn_distance
from perception.pipeline.folder import RunFolder
from perception.report.plots import feature_map
from perception.report.schema import REAL_CAMERA, SIMULATED_CAMERA, CoverageExample, PoseExample, UnlabelledEvaluation
from perception.runtime import Estimate, PoseEstimator
from perception.training.selection import CHOICE, candidate_path

GAP_IMAGES = 200
"""The most renders that the gap is measured on."""
_LEAST_CONFIDENT_SHOWN = 9
_MOST_CONFIDENT_SHOWN = 3
_LEAST_COVERED_SHOWN = 8
_IMAGES_ON_A_SHEET = 15
_OVERLAY_WIDTH = 560  # Pixels.


class _Features(NamedTuple):
    renders: np.ndarray
    """(n, D)"""
    crops: np.ndarray
    """(m, D)"""


@dataclass(frozen=True)
class _Images:
    """Both domains, framed alike: renders of the part, and crops around it in the photos."""

    renders: list[np.ndarray]
    crops: list[np.ndarray]
    photo_names: list[str]
    """Of each crop's photo."""

    def embed(self, network: str) -> tuple[str, _Features]:
        """The network's short name, and its features."""
        extractor = load_extractor(network)
        features = _Features(embed_all(self.renders, extractor), embed_all(self.crops, extractor))
        return Path(extractor.name).name, features


def evaluate_unlabelled(run: RunFolder, estimator: PoseEstimator, features: str | None = None) -> UnlabelledEvaluation:
    """Also writes the report's pictures. `features` names the network that measures the gap, as `gap` takes it."""
    photos = run.read_photos(run.config.counts.photos or GAP_IMAGES)
    estimates = [
        estimator.estimate_pose(photo.rgb, photo.camera, depth=photo.depth)
        for photo in track(photos, "Estimating poses in the photos", len(photos))
    ]
    images = _Images(_rendered_crops(Dataset(run.dataset), estimator), [], [])
    for photo, estimate in zip(photos, estimates, strict=True):
        if estimate:
            images.crops.append(cut_view(photo.rgb, photo.camera, estimate.view))
            images.photo_names.append(photo.name)
    _write_sheet(run.pictures / "renders.jpg", images.renders)
    _write_sheet(run.pictures / "crops.jpg", images.crops)

    evaluation: UnlabelledEvaluation = {
        "source": SIMULATED_CAMERA if run.simulated else REAL_CAMERA,
        "count": len(photos),
        "found": len(images.crops),
        "median_confidence": float(np.median(_confidences(estimates))),
        "poses": _draw_poses(run, estimator, photos, estimates),
        "gap": {},
    }
    has_enough_images = min(len(images.crops), len(images.renders)) >= MIN_IMAGES
    if has_enough_images and estimator.input_spec.inputs == "rgb":
        _add_gaps(evaluation, run, images, features)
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


def _write_sheet(path: Path, images: list[np.ndarray]) -> None:
    if images:
        stride = math.ceil(len(images) / _IMAGES_ON_A_SHEET)
        write_image(path, contact_sheet(images[::stride], 5, 124))


def _draw_poses(
    run: RunFolder, estimator: PoseEstimator, photos: Sequence[Photo], estimates: Sequence[Estimate | None]
) -> list[PoseExample]:
    """Draws the least confident estimates, and then the most confident."""
    order = np.argsort(_confidences(estimates), kind="stable").tolist()
    least_confident = order[:_LEAST_CONFIDENT_SHOWN]
    most_confident = order[_LEAST_CONFIDENT_SHOWN:][-_MOST_CONFIDENT_SHOWN:]
    rows: list[PoseExample] = []
    for number, index in enumerate(least_confident + most_confident):
        photo = photos[index]
        estimate = estimates[index]
        drawn = overlay(photo.rgb, photo.camera, estimator.part, estimate)
        height = _OVERLAY_WIDTH * drawn.shape[0] // drawn.shape[1]
        picture = f"pose_{number}.jpg"
        write_image(run.pictures / picture, contact_sheet([drawn], 1, _OVERLAY_WIDTH, height))
        rows.append({"name": photo.name, "confidence": estimate.confidence if estimate else None, "picture": picture})
    return rows


def _add_gaps(evaluation: UnlabelledEvaluation, run: RunFolder, images: _Images, network: str | None) -> None:
    """Measures the gap in a generic network's features, and in the encoder's before and after adaptation."""
    by_network = _generic_features(run, images, network)
    encoder_name, encoder_features = images.embed(str(run.encoder_onnx))
    by_network[encoder_name] = encoder_features

    by_stage = {}
    source_only = _source_only_checkpoint(run)
    if source_only:
        _, source_only_features = images.embed(str(source_only))
        by_stage["before"] = _standardized(source_only_features)
    by_stage["after"] = _standardized(encoder_features)
    write_figure(run.pictures / "features.png", feature_map(by_stage))

    def gap(name: str, features: _Features) -> Gap:
        return compare_features(features.renders, features.crops, name, np.random.default_rng(run.seed))

    evaluation["gap"] = {name: gap(name, features) for name, features in by_network.items()}
    evaluation["adaptation"] = {stage: gap(stage, features) for stage, features in by_stage.items()}
    evaluation["least_covered"] = _least_covered(run, images, next(iter(by_network.values())))


def _generic_features(run: RunFolder, images: _Images, network: str | None) -> dict[str, _Features]:
    """Those of the given network, or else of ResNet-18 in a run that downloads weights anyway."""
    if network:
        return dict([images.embed(network)])
    if not run.config.pretrained:
        return {}
    try:
        return dict([images.embed(RESNET)])
    except UserError as error:  # A run on another backbone may have no connection to download this one over.
        say(f"{error} The report does without it.")
        return {}


def _source_only_checkpoint(run: RunFolder) -> Path | None:
    """The last weights that had seen no photo, if the chosen ones are adapted."""
    folder = run / "encoder"
    if not (folder / CHOICE).is_file():
        return None
    candidates = read_json(folder / CHOICE)["candidates"]
    source_only_steps = [candidate["step"] for candidate in candidates if candidate["source_only"]]
    is_adapted = any(candidate["chosen"] and not candidate["source_only"] for candidate in candidates)
    if not source_only_steps or not is_adapted:
        return None
    path = candidate_path(folder, source_only_steps[-1])
    return path if path.is_file() else None


def _standardized(features: _Features) -> _Features:
    """Scaled by the renders' spread. Two encoders differ in scale, which Fréchet and KID would take for a gap."""
    mean = features.renders.mean(axis=0)
    spread = max(float(np.sqrt(features.renders.var(axis=0).mean())), 1e-9)
    return _Features((features.renders - mean) / spread, (features.crops - mean) / spread)


def _least_covered(run: RunFolder, images: _Images, features: _Features) -> list[CoverageExample]:
    """Draws the crops that are furthest from every render, each beside its nearest one."""
    distances, nearest_renders = relative_knn_distance(features.renders, features.crops)
    rows: list[CoverageExample] = []
    for number, index in enumerate(np.argsort(-distances)[:_LEAST_COVERED_SHOWN]):
        picture = f"remote_{number}.jpg"
        pair = [images.crops[index], images.renders[nearest_renders[index]]]
        write_image(run.pictures / picture, contact_sheet(pair, 2, 128))
        rows.append({"name": images.photo_names[index], "remoteness": float(distances[index]), "picture": picture})
    return rows
