"""Supervised training on a few labelled real frames, for users who have some."""

import math
from pathlib import Path

import cv2
import numpy as np

from perception.adapt.context import PhaseContext
from perception.adapt.method import Method
from perception.adapt.pseudo_labels import labelled_views
from perception.console import say
from perception.data.config import PhotoConfig
from perception.data.hooks import BatchHook
from perception.data.photos import Photo
from perception.data.warps import PhotoViews, WarpedFrame, Warper
from perception.errors import require
from perception.formats.bop import Target, find_scene, read_scene_images, read_targets, refuse_test_scene
from perception.formats.images import read_image
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.views import crop_view, cut_view
from perception.metrics.pose import scored_targets
from perception.runtime.pose.maps import STRIDE, InputSpec


class FewLabels(Method):
    """Puts the frames of `data.labelled` into the batches, more often as training goes on."""

    aligns = False

    def __init__(self, config: PhotoConfig, folder: Path, part: Part, input_spec: InputSpec) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        views = load_labelled(folder, part, input_spec, config.max_photos)
        say(f"Training also on {len(views)} labelled real views from {folder}.")
        self._hook = _LabelledHook(views, config.labelled_prob)

    def batch_hook(self, phase: PhaseContext) -> BatchHook:
        return self._hook


class _LabelledHook(BatchHook):
    def __init__(self, views: list[PhotoViews], first_and_last_prob: tuple[float, float]) -> None:
        self._views = views
        self._first_and_last_prob = first_and_last_prob

    def labelled_photo(self, warper: Warper, progress: float, rng: np.random.Generator) -> WarpedFrame | None:
        if rng.random() < np.interp(progress, [0, 1], self._first_and_last_prob):
            return warper.warp_photo(self._views, rng)
        return None


def load_labelled(folder: Path, part: Part, input_spec: InputSpec, max_count: int) -> list[PhotoViews]:
    """Returns views of up to `max_count` labelled instances of the part, evenly spread through a BOP scene."""
    scene = find_scene(folder)
    refuse_test_scene(scene, "data.labelled")
    targets = read_targets(scene)
    instances = [
        (image, target)
        for image in read_scene_images(scene)
        for target in scored_targets(targets.get(image.image_id, []), part)
    ]
    require(instances, f"{scene} has no visible object {part.object_id}. Give data.labelled a scene of this part.")
    stride = math.ceil(len(instances) / max_count)
    views = []
    for image, target in instances[::stride]:
        rgb, camera = image.read()
        mask = _visible_mask_in_crop(target, camera, part, input_spec)
        views.append(labelled_views(Photo(rgb, camera), target.camera_from_part, mask, part, input_spec))
    return views


def _visible_mask_in_crop(target: Target, camera: Camera, part: Part, input_spec: InputSpec) -> np.ndarray:
    """Returns (h, w) float32 on the crop's feature map. Without a mask file, the part counts as unoccluded."""
    side = input_spec.size // STRIDE
    if not target.visible_mask:
        return np.ones((side, side), np.float32)
    centre = transform(target.camera_from_part, part.centre)
    crop = crop_view(centre, part.diameter, input_spec.size, input_spec.span)
    mask = (read_image(target.visible_mask)[..., 0] > 0).astype(np.float32)
    return cv2.resize(cut_view(mask, camera, crop), (side, side), interpolation=cv2.INTER_AREA)
