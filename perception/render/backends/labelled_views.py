"""Training views cut from labelled images that were made elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.bop import Frame, Instance, SceneImage
from perception.formats.dataset import BackendInputs
from perception.formats.files import fingerprint
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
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


class Label(NamedTuple):
    """One annotated instance of the part, and the image that it is in."""

    image: SceneImage
    camera_from_part: np.ndarray
    visible_fraction: float
    read_mask: Callable[[], np.ndarray] | None
    """Returns (H, W) bool, where it is visible."""


class LabelledViews:
    """A `Backend` that renders nothing. Its `flag` selects it, so it is not in the registry."""

    gpu_use = GpuUse.NEVER

    def __init__(self, labels: list[Label], folder: Path, part: Part, config: RenderConfig, flag: str) -> None:
        require(config.appearances == 1, f"appearances is 2, but an image of {flag} has only one. Set it to 1.")
        require(
            not (config.more_meshes or config.robot or config.camera),
            f"{flag} cuts small views of one part. Give one --mesh, and neither --robot nor --camera.",
        )
        rng = np.random.default_rng([config.seed, BOP_LABEL_ORDER_STREAM])
        self._labels = [labels[index] for index in rng.permutation(len(labels))]
        _require_matching_mesh(part, self._labels, folder)

        poses = [label.camera_from_part for label in labels]
        self.title = f"views of the {len(labels):,} labels in {folder}"
        self.inputs = BackendInputs(backend="bop", labels=fingerprint(*poses))

    def worker_count(self, requested: int | None) -> int:
        return requested or cores()

    def seconds_per_frame(self, config: RenderConfig, assets: Assets) -> None:
        return None

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        yield partial(self._frames, config, assets.mesh.part)

    def _frames(self, config: RenderConfig, part: Part, numbers: range) -> Iterator[Frame]:
        for number in numbers:
            if number == numbers.start or number % _VIEWS_PER_LABEL == 0:
                label = self._labels[number // _VIEWS_PER_LABEL % len(self._labels)]
                rgb, camera = label.image.read()
                visible_mask = _read_visible_mask(label, camera)
                part_centre = transform(label.camera_from_part, part.centre)
            rng = np.random.default_rng([config.seed, FRAME_STREAM, number])
            view = random_view(part_centre, part.diameter, config.scene.view, rng)
            yield _cut_frame(rgb, visible_mask, camera, label, part, view)


def _read_visible_mask(label: Label, camera: Camera) -> np.ndarray:
    """(H, W) float32, which is 1 where the part is visible. It is 1 everywhere for a label that has no mask."""
    shape = (camera.height, camera.width)
    if label.read_mask is None:
        return np.ones(shape, np.float32)
    mask = label.read_mask()
    require(mask.shape == shape, f"The mask of {label.image.path} is not the size of its image. Make the masks again.")
    return mask.astype(np.float32)


def _require_matching_mesh(part: Part, labels: list[Label], folder: Path) -> None:
    """Refuses another mesh, or the same one in other units, which would give wrong labels without any sign of it."""
    with_masks = [label for label in labels if label.read_mask]
    if len(with_masks) < len(labels):
        say(f"{len(labels) - len(with_masks):,} labels have no mask of what is visible, and count as unoccluded.")
    if not with_masks:
        return
    candidates = with_masks[:_MESH_CHECK_CANDIDATES]
    most_visible_first = sorted(candidates, key=lambda label: -label.visible_fraction)
    agreements = [_mesh_agreement(part, label) for label in most_visible_first[:_MESH_CHECK_LABELS]]
    require(
        np.median(agreements) >= _MIN_MESH_AGREEMENT,
        f"The mesh, at the poses in {folder}, does not cover the masks. "
        "Give the --mesh that those scenes were labelled with, in its --units.",
    )


def _mesh_agreement(part: Part, label: Label) -> float:
    """The IoU of the visible mask and the projected mesh, over the visible fraction. The right mesh gives about 1."""
    _, camera = label.image.read()
    visible = _read_visible_mask(label, camera) > 0
    projected = draw_depth(part.coarse, label.camera_from_part, camera) > 0
    iou = (visible & projected).sum() / max(1, (visible | projected).sum())
    return iou / label.visible_fraction


def _cut_frame(
    rgb: np.ndarray, visible_mask: np.ndarray, camera: Camera, label: Label, part: Part, view: View
) -> Frame:
    """Resamples an image and its label into `view`. Depth is drawn from the mesh, and is 0 off the visible part."""
    view_from_part = view.view_from_camera @ label.camera_from_part
    depth = draw_depth(part, view_from_part, view.intrinsics).astype(np.float32)
    amodal = depth > 0
    visible = amodal & (cut_view(visible_mask, camera, view) > _MASK_THRESHOLD)
    instance = Instance(part.object_id, view_from_part, amodal, visible)
    return Frame(cut_view(rgb, camera, view), depth * visible, view.intrinsics, [instance])
