"""Depth images. Inside the package they are (H, W) float32 metres along z, and 0 where there is no reading."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.camera_files import stored_camera
from perception.formats.files import expecting, numbers
from perception.formats.photos import depth_candidates
from perception.geometry.camera import valid_depth
from perception.geometry.drawing import depth_picture

_SUFFIXES = (".png", ".tif", ".tiff")

# A median depth outside this range, in metres, means that the units are wrong.
_MIN_MEDIAN_DEPTH = 0.02
_MAX_MEDIAN_DEPTH = 50


class RgbdImage(NamedTuple):
    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray
    """(H, W) float32 metres."""


def read_depth(path: Path, scale: float) -> np.ndarray:
    """Reads an image of 16-bit counts, of `scale` millimetres each, or an image of floats in metres."""
    content = np.frombuffer(path.read_bytes(), np.uint8)
    stored = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if len(content) else None
    if stored is None:
        raise UserError(f"{path} is damaged or not an image. Replace it.")
    require(
        stored.ndim == 2 and stored.dtype in (np.uint16, np.float32),
        f"{path} is not a depth image. Save one channel, as a 16-bit PNG or a float TIFF, and not as colours.",
    )
    metres_per_unit = scale / 1000 if stored.dtype == np.uint16 else 1
    depth = valid_depth(stored * metres_per_unit)
    if depth.any():
        median = np.median(depth[depth > 0])
        require(
            _MIN_MEDIAN_DEPTH < median < _MAX_MEDIAN_DEPTH,
            f"{path} reads as {median:.3g} m away. Floats must be metres, and the camera file's depth_scale must be "
            "the millimetres in one count.",
        )
    return depth


@dataclass(frozen=True)
class DepthFiles:
    """Finds and reads the depth image that belongs to a photo."""

    scale: float
    """The millimetres in one count."""
    alone: bool
    """Whether the encoder uses only depth, so that the photo's own file may be the depth image."""

    def read(self, photo: Path, rgb: np.ndarray) -> RgbdImage:
        """Pairs `rgb`, which was read from `photo`, with its depth.

        If the photo is itself the depth image, a visualization of the depth takes the place of `rgb`.
        """
        path = self._find(photo)
        depth = read_depth(path, self.scale)
        require(depth.shape == rgb.shape[:2], f"{path} is not the size of {photo}. Align the depth to the colour.")
        if path.samefile(photo):
            return RgbdImage(depth_picture(depth), depth)
        return RgbdImage(rgb, depth)

    def _find(self, photo: Path) -> Path:
        path = find_depth(photo)
        if path is not None:
            return path
        require(
            self.alone and photo.suffix.lower() in _SUFFIXES,
            f"{photo} has no depth image, and the encoder needs one. Put it at {depth_candidates(photo)[0]}.",
        )
        return photo


class DepthReader:
    """Reads the depth that a pose encoder needs, or that can refine the poses of one that sees only colour.

    Args:
        inputs: The encoder's inputs: "rgb", "depth" or "rgbd".
        ignores_depth: Whether to leave the depth images of an RGB encoder unread.
    """

    def __init__(self, inputs: str = "rgb", ignores_depth: bool = False) -> None:
        self.is_required = inputs != "rgb"
        require(not (self.is_required and ignores_depth), "The encoder needs depth. Leave out --no-depth.")
        self.ignores_depth = ignores_depth
        self._alone = inputs == "depth"
        self._has_warned = False

    def read(self, photo: Path, rgb: np.ndarray, scale: Callable[[], float]) -> tuple[np.ndarray, np.ndarray | None]:
        """As `DepthFiles.read`, but a depth image that is not required may be missing or unusable.

        `scale` gives the millimetres in one count. It is called only if there is a depth image.
        """
        if self.is_required:
            return DepthFiles(scale(), self._alone).read(photo, rgb)
        path = None if self.ignores_depth else find_depth(photo)
        if path is None or path.samefile(photo):
            return rgb, None
        try:
            return DepthFiles(scale(), alone=False).read(photo, rgb)
        except UserError as error:
            if not self._has_warned:
                self._has_warned = True
                say(f"Warning: {error} Photos with such depth are used without it.")
            return rgb, None


def find_depth(photo: Path) -> Path | None:
    return next((path for path in depth_candidates(photo) if path.is_file()), None)


def depth_files(inputs: str, camera: Path) -> DepthFiles | None:
    """Makes the reader of depth images for an encoder, or returns None if it needs no depth.

    Args:
        inputs: The encoder's inputs: "rgb", "depth" or "rgbd".
        camera: The camera file, whose `depth_scale` is 1 by default.
    """
    if inputs == "rgb":
        return None
    return DepthFiles(depth_scale(camera), alone=inputs == "depth")


def depth_scale(camera: Path) -> float:
    """The millimetres in one count of a depth image, by a camera file."""
    with expecting(camera, "a depth_scale, if any, in millimetres"):
        stored = stored_camera(camera)
        is_bare_matrix = isinstance(stored, list)
        values = {} if is_bare_matrix else {str(key).strip().lower(): value for key, value in stored.items()}
        scale = float(numbers(values.get("depth_scale", 1)))
    require(scale > 0, f"{camera}: depth_scale is {scale}. Give the millimetres in one count.")
    return scale
