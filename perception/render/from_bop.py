"""Training views cut from labelled BOP scenes that were made elsewhere, such as BlenderProc's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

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
from perception.formats.files import fingerprint
from perception.formats.images import read_image
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import View, cut_view
from perception.machine import cores
from perception.render.backends import Frames
from perception.render.config import RenderConfig
from perception.scene.assets import Assets
from perception.scene.framing import random_view

_VIEWS_IN_A_ROW = 2  # Of one label: decoding its image costs more than cutting a view.
_MIN_AGREEMENT = 0.5


def _cut(rgb: np.ndarray, seen: np.ndarray, camera: Camera, target: Target, part: Part, view: View) -> Frame:
    """`seen` (H, W) float32 is 1 where the part is in sight. Depth is drawn from the mesh, and is 0 elsewhere."""
    pose = invert(rigid(view.camera_from_view)) @ target.camera_from_part
    depth = draw_depth(part, pose, view.lens).astype(np.float32)
    visible = (depth > 0) & (cut_view(seen, camera, view) > 0.3)
    instance = Instance(part.object_id, pose, depth > 0, visible)
    return Frame(cut_view(rgb, camera, view), depth * visible, view.lens, [instance])


def _read_seen(target: Target, camera: Camera) -> np.ndarray:
    if target.visible_mask is None:
        return np.ones((camera.height, camera.width), np.float32)
    seen = (read_image(target.visible_mask)[..., 0] > 0).astype(np.float32)
    require(
        seen.shape == (camera.height, camera.width),
        f"{target.visible_mask} is not the size of its image. Make the masks again.",
    )
    return seen


class BopScenes:
    def __init__(self, folder: Path, part: Part, config: RenderConfig) -> None:
        require(config.appearances == 1, "looks is 2, but a BOP image has only one look. Set it to 1.")
        require(
            not (config.more_meshes or config.robot or config.camera),
            "--from-bop cuts small views of one part. Give one --mesh, and neither --robot nor --camera.",
        )
        labels: list[tuple[SceneImage, Target]] = []
        scenes = find_scenes(folder)
        for scene in track(scenes, "Reading labels", len(scenes)):
            refuse_test_scene(scene, "--from-bop")
            targets = read_targets(scene)
            labels += [
                (image, target)
                for image in read_scene_images(scene)
                for target in targets.get(image.image_id, [])
                if target.object_id == part.object_id and target.visible_fraction >= MIN_VISIBLE_FRACTION
            ]
        require(labels, f"{folder} has no visible object {part.object_id}. Give its --mesh, or its --object-id.")
        self._labels = [labels[index] for index in np.random.default_rng([config.seed, 5]).permutation(len(labels))]
        self._check_mesh(part)
        self.title = f"views of the {len(labels):,} labels in {folder}"
        self.inputs = {"backend": "bop", "labels": fingerprint(*(target.camera_from_part for _, target in labels))}

    def _check_mesh(self, part: Part) -> None:
        """Another mesh, or the same in other units, would give wrong labels without a sign."""
        masked = [label for label in self._labels if label[1].visible_mask]
        if len(masked) < len(self._labels):
            say(f"{len(self._labels) - len(masked):,} labels have no mask in mask_visib/, and count as unoccluded.")
        agreements = []
        for image, target in sorted(masked[:200], key=lambda label: -label[1].visible_fraction)[:8]:
            camera = image.read()[1]
            seen, drawn = _read_seen(target, camera) > 0, draw_depth(part.coarse, target.camera_from_part, camera) > 0
            agreements.append((seen & drawn).sum() / max(1, (seen | drawn).sum()) / target.visible_fraction)
        require(
            not agreements or np.median(agreements) >= _MIN_AGREEMENT,
            f"The mesh, at the poses in {self._labels[0][0].path.parents[1]}, does not cover the masks. "
            "Give the --mesh that those scenes were labelled with, in its --units.",
        )

    def workers(self, asked: int | None) -> int:
        return asked or cores()

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, slot: int) -> Iterator[Frames]:
        yield partial(self._frames, config, assets.mesh.part)

    def _frames(self, config: RenderConfig, part: Part, numbers: range) -> Iterator[Frame]:
        for number in numbers:
            if number == numbers.start or number % _VIEWS_IN_A_ROW == 0:
                image, target = self._labels[number // _VIEWS_IN_A_ROW % len(self._labels)]
                rgb, camera = image.read()
                seen, centre = _read_seen(target, camera), transform(target.camera_from_part, part.centre)
            rng = np.random.default_rng([config.seed, 1, number])
            yield _cut(rgb, seen, camera, target, part, random_view(centre, part.diameter, config.scene.view, rng))
