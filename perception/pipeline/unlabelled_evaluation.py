"""What can be said without labels: how often the part is found, and how far the photos are from the renders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say, track
from perception.data.photos import Photo
from perception.errors import UserError
from perception.evaluate.features import RESNET, load_extractor
from perception.evaluate.gap import MIN_IMAGES, compare, embed_all
from perception.evaluate.overlay import overlay
from perception.formats.dataset import Dataset
from perception.formats.files import read_json
from perception.formats.images import write_figure, write_image
from perception.geometry.drawing import contact_sheet
from perception.geometry.poses import transform
from perception.geometry.views import cut_view
from perception.metrics.transfer import remoteness
from perception.pipeline.folder import RunFolder
from perception.pipeline.stages import own_photos
from perception.report.plots import feature_map
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.training.selection import CHOICE, candidate_path

GAP_IMAGES = 200
_WORST, _BEST, _REMOTEST = 9, 3, 8
Sides = tuple[np.ndarray, np.ndarray]
"""The features (n, D) of the renders, and (m, D) of the crops."""


@dataclass(frozen=True)
class _Images:
    renders: list[np.ndarray]
    crops: list[np.ndarray]
    names: list[str]
    """Of the crops' photos."""

    def embedded(self, features: str) -> tuple[str, Sides]:
        extractor = load_extractor(features)
        return Path(extractor.name).name, (embed_all(self.renders, extractor), embed_all(self.crops, extractor))


def _close_renders(dataset: Dataset, estimator: PoseEstimator) -> list[np.ndarray]:
    """The dataset's last close views: framed as the photos' crops are, and the least trained on."""
    part, input_spec, found = estimator.part, estimator.input_spec, []
    for index in reversed(range(len(dataset))):
        frame = dataset[index]
        for instance in (it for it in frame.instances[:1] if it.object_id == part.object_id):
            size = frame.camera.fx * part.diameter / transform(instance.camera_from_part, part.centre)[2]
            found += [frame.rgb] * bool(size > 0.8 * input_spec.span * input_spec.size)
        if len(found) >= GAP_IMAGES:
            break
    return found


def _draw_poses(
    run: RunFolder, estimator: PoseEstimator, photos: Sequence[Photo], estimates: Sequence[Estimate | None]
) -> list[dict[str, Any]]:
    """The least confident first, and at the end the most."""
    order = np.argsort([it.confidence if it else 0 for it in estimates], kind="stable").tolist()
    rows = []
    for place, at in enumerate(order[:_WORST] + order[_WORST:][-_BEST:]):
        photo, estimate, picture = photos[at], estimates[at], f"pose_{place}.jpg"
        drawn = overlay(photo.rgb, photo.camera, estimator.part, estimate)
        write_image(run.pictures / picture, contact_sheet([drawn], 1, 560, 560 * drawn.shape[0] // drawn.shape[1]))
        rows.append({"name": photo.name, "confidence": estimate and estimate.confidence, "picture": picture})
    return rows


def _least_covered(run: RunFolder, images: _Images, sides: Sides) -> list[dict[str, Any]]:
    (distances, nearest), rows = remoteness(*sides), []
    for place, at in enumerate(np.argsort(-distances)[:_REMOTEST]):
        picture = f"remote_{place}.jpg"
        write_image(run.pictures / picture, contact_sheet([images.crops[at], images.renders[nearest[at]]], 2, 128))
        rows.append({"name": images.names[at], "remoteness": float(distances[at]), "picture": picture})
    return rows


def _control(run: RunFolder) -> Path | None:
    """The last weights that had seen no photo, if those in use have."""
    choice = run / "encoder" / CHOICE
    candidates = read_json(choice)["candidates"] if choice.is_file() else []
    steps = [it["step"] for it in candidates if it["source_only"]]
    adapted = any(it["chosen"] and not it["source_only"] for it in candidates)
    return path if steps and adapted and (path := candidate_path(choice.parent, steps[-1])).is_file() else None


def _in_own_spread(sides: Sides) -> Sides:
    """Two encoders' features have other scales, which the Fréchet distance and KID would take for a gap."""
    mean, spread = sides[0].mean(axis=0), max(float(np.sqrt(sides[0].var(axis=0).mean())), 1e-9)
    return (sides[0] - mean) / spread, (sides[1] - mean) / spread


def _measure_gaps(run: RunFolder, images: _Images, features: str | None) -> dict[str, Any]:
    def gap(name: str, sides: Sides) -> dict[str, Any]:
        return compare(*sides, name, np.random.default_rng(run.config.render.seed))

    pretrained = run.config.fit.get("model", {}).get("network", {}).get("pretrained", True)
    spaces = dict([images.embedded(features)] if features else [])
    if pretrained and not features:
        try:
            spaces = dict([images.embedded(RESNET)])
        except UserError as error:  # A run on another backbone may have no network to get this one from.
            say(f"{error} The report does without it.")
    name, own = images.embedded(str(run / "encoder.onnx"))
    spaces[name], control = own, _control(run)
    stages = {"before": images.embedded(str(control))[1]} if control else {}
    stages = {key: _in_own_spread(sides) for key, sides in (stages | {"after": own}).items()}
    write_figure(run.pictures / "features.png", feature_map(stages))
    return {
        "gap": {name: gap(name, sides) for name, sides in spaces.items()},
        "adaptation": {key: gap(key, sides) for key, sides in stages.items()},
        "least_covered": _least_covered(run, images, next(iter(spaces.values()))),
    }


def evaluate_unlabelled(run: RunFolder, estimator: PoseEstimator, features: str | None = None) -> dict[str, Any]:
    """`features` names the network that measures the look of the images, as `gap` takes it."""
    photos = own_photos(run, run.config.counts.photos or GAP_IMAGES)
    estimates = [
        estimator.estimate_pose(it.rgb, it.camera, depth=it.depth)
        for it in track(photos, "Examining photos", len(photos))
    ]
    found = [(photo, it) for photo, it in zip(photos, estimates, strict=True) if it]
    crops = [cut_view(photo.rgb, photo.camera, it.view) for photo, it in found]
    images = _Images(_close_renders(Dataset(run.dataset), estimator), crops, [photo.name for photo, _ in found])
    for name, some in (("renders", images.renders), ("crops", crops)):
        if some:
            write_image(run.pictures / f"{name}.jpg", contact_sheet(some[:: -(-len(some) // 15)], 5, 124))
    measurable = min(len(crops), len(images.renders)) >= MIN_IMAGES and estimator.input_spec.inputs == "rgb"
    return {
        "source": "simulated stand-in" if run.simulated else "camera",
        "count": len(photos),
        "found": len(crops),
        "median_confidence": float(np.median([it.confidence if it else 0.0 for it in estimates])),
        "poses": _draw_poses(run, estimator, photos, estimates),
        **(_measure_gaps(run, images, features) if measurable else {"gap": {}}),
    }
