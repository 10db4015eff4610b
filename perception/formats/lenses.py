"""Pairs photos with their camera."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from perception.console import say
from perception.formats.cameras import check_frame_size, read_camera, states_size
from perception.formats.images import image_sizes
from perception.geometry.camera import Camera

_SAMPLED = 50


def photos_camera(path: Path, photos: Sequence[Path]) -> Camera:
    """A file that states no size is taken to be for the size that most of the photos have."""
    if states_size(path):
        return read_camera(path)
    sizes = image_sizes(photos[:: 1 + len(photos) // _SAMPLED])
    return read_camera(path, max(sizes, key=sizes.count, default=None))


class Lenses:
    """Among photos of the camera's own size, one of the same shape is taken to be a resized copy.

    Where none has that size, the file is more likely another camera's, and is refused.
    """

    def __init__(self, camera: Camera, photos: Sequence[Path]) -> None:
        self._camera, self._photos, self._told = camera, photos, False

    @cached_property
    def _some_match(self) -> bool:
        return any(image_sizes([it]) == [(self._camera.width, self._camera.height)] for it in self._photos)

    def of(self, rgb: np.ndarray, name: object) -> Camera:
        camera, (height, width) = self._camera, rgb.shape[:2]
        if (width, height) != (camera.width, camera.height) and camera.has_shape_of(width, height) and self._some_match:
            if not self._told:
                say(f"{name} is {width}x{height}. It and any like it are taken to be resized copies.")
            self._told = True
            return camera.resized(width, height)
        check_frame_size(rgb, camera, name)
        return camera
