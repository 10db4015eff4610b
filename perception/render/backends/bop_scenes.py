"""`--from-bop`: training views from labelled BOP scenes that were made elsewhere, such as BlenderProc's."""

from functools import partial
from pathlib import Path

import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.bop import MIN_VISIBLE_FRACTION, find_scenes, read_scene_images, read_targets, refuse_test_scene
from perception.formats.images import read_image
from perception.geometry.part import Part
from perception.render.backends.labelled_views import Label, LabelledViews
from perception.render.config import RenderConfig


def bop_scenes(folder: Path, part: Part, config: RenderConfig) -> LabelledViews:
    labels = _read_labels(folder, part.object_id)
    require(labels, f"{folder} has no visible object {part.object_id}. Give its --mesh, or its --object-id.")
    return LabelledViews(labels, folder, part, config, "--from-bop")


def _read_labels(folder: Path, object_id: int) -> list[Label]:
    """Every instance of the object in the folder's scenes that is visible enough to train on."""
    labels = []
    scenes = find_scenes(folder)
    for scene in track(scenes, "Reading labels", len(scenes)):
        refuse_test_scene(scene, "--from-bop")
        targets_by_image = read_targets(scene)
        for image in read_scene_images(scene):
            for target in targets_by_image.get(image.image_id, []):
                if target.object_id == object_id and target.visible_fraction >= MIN_VISIBLE_FRACTION:
                    read_mask = partial(_read_mask, target.visible_mask) if target.visible_mask else None
                    labels.append(Label(image, target.camera_from_part, target.visible_fraction, read_mask))
    return labels


def _read_mask(path: Path) -> np.ndarray:
    return read_image(path)[..., 0] > 0
