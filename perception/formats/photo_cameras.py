"""Pairs photos with their camera."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from perception.console import say, say_once
from perception.formats.cameras import CameraFile, check_frame_size
from perception.formats.images import UPSIDE_DOWN, image_sizes, orientation, zoom_settings
from perception.geometry.camera import Camera

_MAX_SAMPLED_PHOTOS = 50
_MAX_PHOTOS_FOR_ZOOM = 1000
_MAX_ZOOM_RATIO = 1.02


def photos_camera(path: Path, photos: Sequence[Path]) -> Camera:
    """Reads the camera file of some photos. One that states no size is taken to be for their most common size."""
    return camera_for_photos(CameraFile(path), photos)


def camera_for_photos(camera_file: CameraFile, photos: Sequence[Path]) -> Camera:
    """As `photos_camera`, for a file that is already parsed."""
    warn_of_different_zooms(photos)
    if camera_file.size is not None:
        return camera_file.camera()
    stride = 1 + len(photos) // _MAX_SAMPLED_PHOTOS
    sizes = image_sizes(photos[::stride])
    most_common_size = max(sizes, key=sizes.count, default=None)
    return camera_file.camera(most_common_size)


def warn_of_different_zooms(photos: Sequence[Path]) -> None:
    """One camera file cannot be right for photos of different focal lengths."""
    zooms = zoom_settings(photos[:: 1 + len(photos) // _MAX_PHOTOS_FOR_ZOOM])
    if zooms and max(zooms.values()) > _MAX_ZOOM_RATIO * min(zooms.values()):
        widest = min(zooms, key=zooms.__getitem__)
        longest = max(zooms, key=zooms.__getitem__)
        say_once(
            f"Warning: by their EXIF tags, {longest} has {zooms[longest] / zooms[widest]:.2f} times the focal length "
            f"of {widest}. One camera file cannot suit both, so distances will be wrong by up to that factor. "
            "Keep one zoom."
        )


class PhotoCameras:
    """Gives each photo of a set its camera, at the photo's own resolution.

    A photo of another size but the same aspect ratio is taken to be a resized copy, provided that some photo has the
    camera's own size. If none has, the camera file is more likely another camera's, and the photo is refused.
    """

    def __init__(self, camera: Camera, photos: Sequence[Path]) -> None:
        self._camera = camera
        self._camera_size = (camera.width, camera.height)
        self._photos = photos
        self._has_reported_resizing = False

    @cached_property
    def _some_photo_has_camera_size(self) -> bool:
        return any(self._camera_size in image_sizes([photo]) for photo in self._photos)

    def camera_for(self, rgb: np.ndarray, name: object) -> Camera:
        """Returns the camera of an (H, W, 3) photo. `name` names the photo in messages."""
        camera = self._camera_of_its_size(rgb, name)
        is_turned = isinstance(name, Path) and orientation(name) == UPSIDE_DOWN and self._some_photo_is_upright
        return camera.upside_down() if is_turned else camera

    @cached_property
    def _some_photo_is_upright(self) -> bool:
        """If so, the camera file is for the sensor's own orientation."""
        return any(orientation(photo) == 1 for photo in self._photos)

    def _camera_of_its_size(self, rgb: np.ndarray, name: object) -> Camera:
        height, width = rgb.shape[:2]
        is_resized_copy = (
            (width, height) != self._camera_size
            and self._camera.has_aspect_ratio_of(width, height)
            and self._some_photo_has_camera_size
        )
        if not is_resized_copy:
            check_frame_size(rgb, self._camera, name)
            return self._camera
        if not self._has_reported_resizing:
            say(f"{name} is {width}x{height}. It and any like it are taken to be resized copies.")
            self._has_reported_resizing = True
        return self._camera.resized(width, height)
