"""Training views cut from labelled BOP scenes that were made elsewhere, such as BlenderProc's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.console import say, track
from perception.errors import require
from perception.formats.bop import (
    MIN_VISIBLE_FRACTION,
    Frame,
    Instance,
    SceneImage,
    Target,
    find_scenes,
    read_scene_images,
    read_targets,
    refuse_test_scene,
)
from perception.formats.dataset import BackendInputs
from perception.formats.files import fingerprint
from perception.formats.images import read_image
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import View, cut_view
from perception.machine import cores
from perception.render.backends.base import FrameSource, GpuUse
from perception.render.config import RenderConfig
from perception.render.random_streams import BOP_LABEL_ORDER_STREAM, FRAME_STREAM
from perception.scene.assets import Assets
from perception.scene.framing import random_view

_VIEWS_PER_LABEL = 2  # Consecutive frames share a label, since decoding its image costs more than cutting a view.
_MASK_THRESHOLD = 0.3  # The value above which a pixel of the resampled mask counts as visible.
_MESH_CHECK_CANDIDATES = 200  # The mesh is checked against the most visible of this many labels.
_MESH_CHECK_LABELS = 8
_MIN_MESH_AGREEMENT = 0.5


class _Label(NamedTuple):
    """One annotated instance of the part, and the image that it is in."""

    image: SceneImage
    target: Target


class BopScenes:
    """A `Backend` that renders nothing. `--from-bop` selects it, so it is not in the registry."""

    gpu_use = GpuUse.NEVER

    def __init__(self, folder: Path, part: Part, config: RenderConfig) -> None:
        require(config.appearances == 1, "appearances is 2, but a BOP image has only one appearance. Set it to 1.")
        require(
            not (config.more_meshes or config.robot or config.camera),
            "--from-bop cuts small views of one part. Give one --mesh, and neither --robot nor --camera.",
        )
        labels = _read_labels(folder, part.object_id)
        require(labels, f"{folder} has no visible object {part.object_id}. Give its --mesh, or its --object-id.")

        rng = np.random.default_rng([config.seed, BOP_LABEL_ORDER_STREAM])
        self._labels = [labels[index] for index in rng.permutation(len(labels))]
        _require_matching_mesh(part, self._labels)

        poses = [label.target.camera_from_part for label in labels]
        self.title = f"views of the {len(labels):,} labels in {folder}"
        self.inputs = BackendInputs(backend="bop", labels=fingerprint(*poses))

    def worker_count(self, requested: int | None) -> int:
        return requested or cores()

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        yield partial(self._frames, config, assets.mesh.part)

    def _frames(self, config: RenderConfig, part: Part, numbers: range) -> Iterator[Frame]:
        for number in numbers:
            if number == numbers.start or number % _VIEWS_PER_LABEL == 0:
                image, target = self._labels[number // _VIEWS_PER_LABEL % len(self._labels)]
                rgb, camera = image.read()
                visible_mask = _read_visible_mask(target, camera)
                part_centre = transform(target.camera_from_part, part.centre)
            rng = np.random.default_rng([config.seed, FRAME_STREAM, number])
            view = random_view(part_centre, part.diameter, config.scene.view, rng)
            yield _cut_frame(rgb, visible_mask, camera, target, part, view)


def _read_labels(folder: Path, object_id: int) -> list[_Label]:
    """Every instance of the object in the folder's scenes that is visible enough to train on."""
    labels = []
    scenes = find_scenes(folder)
    for scene in track(scenes, "Reading labels", len(scenes)):
        refuse_test_scene(scene, "--from-bop")
        targets_by_image = read_targets(scene)
        for image in read_scene_images(scene):
            for target in targets_by_image.get(image.image_id, []):
                if target.object_id == object_id and target.visible_fraction >= MIN_VISIBLE_FRACTION:
                    labels.append(_Label(image, target))
    return labels


def _read_visible_mask(target: Target, camera: Camera) -> np.ndarray:
    """(H, W) float32, which is 1 where the part is visible. It is 1 everywhere for a label that has no mask."""
    shape = (camera.height, camera.width)
    if target.visible_mask is None:
        return np.ones(shape, np.float32)
    mask = read_image(target.visible_mask)[..., 0] > 0
    require(mask.shape == shape, f"{target.visible_mask} is not the size of its image. Make the masks again.")
    return mask.astype(np.float32)


def _require_matching_mesh(part: Part, labels: list[_Label]) -> None:
    """Refuses another mesh, or the same one in other units, which would give wrong labels without any sign of it."""
    with_masks = [label for label in labels if label.target.visible_mask]
    if len(with_masks) < len(labels):
        say(f"{len(labels) - len(with_masks):,} labels have no mask in mask_visib/, and count as unoccluded.")
    if not with_masks:
        return
    candidates = with_masks[:_MESH_CHECK_CANDIDATES]
    most_visible_first = sorted(candidates, key=lambda label: -label.target.visible_fraction)
    agreements = [_mesh_agreement(part, label) for label in most_visible_first[:_MESH_CHECK_LABELS]]
    require(
        np.median(agreements) >= _MIN_MESH_AGREEMENT,
        f"The mesh, at the poses in {labels[0].image.path.parents[1]}, does not cover the masks. "
        "Give the --mesh that those scenes were labelled with, in its --units.",
    )


def _mesh_agreement(part: Part, label: _Label) -> float:
    """The IoU of the visible mask and the projected mesh, over the visible fraction. The right mesh gives about 1."""
    _, camera = label.image.read()
    visible = _read_visible_mask(label.target, camera) > 0
    projected = draw_depth(part.coarse, label.target.camera_from_part, camera) > 0
    iou = (visible & projected).sum() / max(1, (visible | projected).sum())
    return iou / label.target.visible_fraction


def _cut_frame(
    rgb: np.ndarray, visible_mask: np.ndarray, camera: Camera, target: Target, part: Part, view: View
) -> Frame:
    """Resamples an image and its label into `view`. Depth is drawn from the mesh, and is 0 off the visible part."""
    view_from_part = invert(rigid(view.camera_from_view)) @ target.camera_from_part
    depth = draw_depth(part, view_from_part, view.intrinsics).astype(np.float32)
    amodal = depth > 0
    visible = amodal & (cut_view(visible_mask, camera, view) > _MASK_THRESHOLD)
    instance = Instance(part.object_id, view_from_part, amodal, visible)
    return Frame(cut_view(rgb, camera, view), depth * visible, view.intrinsics, [instance])
