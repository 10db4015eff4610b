"""The domain gap between a run's renders and its photos, before and after adaptation."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.console import say
from perception.errors import UserError
from perception.evaluate.features import RESNET, load_extractor
from perception.evaluate.gap import compare_features, embed_all
from perception.evaluate.results import Gap
from perception.formats.files import read_json
from perception.formats.images import write_figure, write_image
from perception.geometry.drawing import contact_sheet
from perception.metrics.transfer import relative_knn_distance
from perception.pipeline.folder import RunFolder
from perception.report.plots import feature_map
from perception.report.schema import CoverageExample, UnlabelledEvaluation
from perception.training.selection import CHOICE, candidate_path

GAP_IMAGES = 200
"""The most renders that the gap is measured on."""
_LEAST_COVERED_SHOWN = 8
_IMAGES_ON_A_SHEET = 15


class _Features(NamedTuple):
    renders: np.ndarray
    """(n, D)"""
    photos: np.ndarray
    """(m, D)"""


@dataclass(frozen=True)
class DomainImages:
    """Both domains, framed alike: as whole frames, or as crops around the part."""

    renders: list[np.ndarray]
    photos: list[np.ndarray]
    photo_names: list[str]

    def embed(self, network: str) -> tuple[str, _Features]:
        """The network's short name, and its features."""
        extractor = load_extractor(network)
        features = _Features(embed_all(self.renders, extractor), embed_all(self.photos, extractor))
        return Path(extractor.name).name, features

    def write_sheets(self, folder: Path) -> None:
        _write_sheet(folder / "renders.jpg", self.renders)
        _write_sheet(folder / "crops.jpg", self.photos)


def add_gaps(evaluation: UnlabelledEvaluation, run: RunFolder, images: DomainImages, network: str | None) -> None:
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
        return compare_features(features.renders, features.photos, name, np.random.default_rng(run.seed))

    evaluation["gap"] = {name: gap(name, features) for name, features in by_network.items()}
    evaluation["adaptation"] = {stage: gap(stage, features) for stage, features in by_stage.items()}
    evaluation["least_covered"] = _least_covered(run, images, next(iter(by_network.values())))


def _generic_features(run: RunFolder, images: DomainImages, network: str | None) -> dict[str, _Features]:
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
    return _Features((features.renders - mean) / spread, (features.photos - mean) / spread)


def _least_covered(run: RunFolder, images: DomainImages, features: _Features) -> list[CoverageExample]:
    """Draws the photos that are furthest from every render, each beside its nearest one."""
    distances, nearest_renders = relative_knn_distance(features.renders, features.photos)
    rows: list[CoverageExample] = []
    for number, index in enumerate(np.argsort(-distances)[:_LEAST_COVERED_SHOWN]):
        picture = f"remote_{number}.jpg"
        pair = [images.photos[index], images.renders[nearest_renders[index]]]
        write_image(run.pictures / picture, _tiled(pair, 2, 128))
        rows.append({"name": images.photo_names[index], "remoteness": float(distances[index]), "picture": picture})
    return rows


def _write_sheet(path: Path, images: list[np.ndarray]) -> None:
    if images:
        stride = math.ceil(len(images) / _IMAGES_ON_A_SHEET)
        write_image(path, _tiled(images[::stride], 5, 124))


def _tiled(images: list[np.ndarray], columns: int, width: int) -> np.ndarray:
    """A contact sheet whose tiles have the shape of the images."""
    return contact_sheet(images, columns, width, width * images[0].shape[0] // images[0].shape[1])
