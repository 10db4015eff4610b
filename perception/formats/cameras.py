"""Reads and writes camera files, finds the one that goes with some images, and checks images against it."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.bags import is_bag, split_topic
from perception.formats.camera_files import stored_camera
from perception.formats.files import expecting, write_json
from perception.formats.intrinsics import (
    CAMERA_FILE_CONTENT,
    Size,
    camera_fields,
    camera_matrix,
    distortion,
    stated_size,
)
from perception.geometry.camera import Camera

_CAMERA_FILE_NAMES = ("camera.json", "camera.yaml", "camera.yml", "camera.xml", "camera_info.yaml")
_MAX_CENTRE_OFFSET = 0.15  # Of the principal point from the image's centre, as a fraction of the image's side.
_GUESSED_FOV_DEG = 60  # Along the image's longer side.


class CameraFile:
    """A camera file that has been parsed, for a caller who must know whether it states an image size.

    Attributes:
        size: The image size that the file states, or None.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with expecting(path, CAMERA_FILE_CONTENT):
            self._stored = stored_camera(path)
            if isinstance(self._stored, dict) and "mount_from_camera" in self._stored:  # A rig's calibration.json.
                self._stored = self._stored["camera"]
            self.size = stated_size(camera_fields(self._stored, path), path)

    def camera(self, size: Size | None = None) -> Camera:
        """`size` is the images' width and height. It is used only if the file states none."""
        return camera_from_values(self._stored, self.path, size)


def read_camera(path: str | Path, size: Size | None = None) -> Camera:
    """Reads a camera file. `size` is the images' width and height, for a file that does not state them."""
    return CameraFile(Path(path)).camera(size)


def camera_from_values(stored: Any, path: Path, size: Size | None = None) -> Camera:
    """Makes a camera from parsed JSON or YAML, and checks that it is plausible.

    Args:
        stored: A mapping in any of the forms that camera files take, or a bare matrix as a list.
        path: The file that it came from, for messages.
        size: The images' width and height, in case `stored` does not state them.
    """
    with expecting(path, CAMERA_FILE_CONTENT):
        fields = camera_fields(stored, path)
        size_in_file = stated_size(fields, path)
        size = size_in_file or size
        if size is None:
            raise UserError(
                f"{path} does not say which image size it is for. It must hold {CAMERA_FILE_CONTENT}, with that size."
            )
        width, height = size
        camera = Camera.from_matrix(camera_matrix(fields, size, path), width, height, distortion(fields, path))
        require(float(fields.get("binningx", 0)) <= 1, f"{path} is for binned images. Calibrate at their own size.")
    require(
        min(camera.fx, camera.fy) > 1,
        f"{path} has an impossible focal length. If the camera was never calibrated, run `sim2real rig camera`.",
    )
    if size_in_file is None:
        _check_principal_point(camera, path)
    return camera


def _check_principal_point(camera: Camera, path: Path) -> None:
    """For a file without a size, the principal point is the only sign that it was made for other images."""
    offset = max(abs(camera.cx / camera.width - 0.5), abs(camera.cy / camera.height - 0.5))
    require(
        offset < _MAX_CENTRE_OFFSET,
        f"{path} is centred on {camera.cx:.0f}, {camera.cy:.0f}, so it looks made for images of about "
        f"{2 * camera.cx:.0f}x{2 * camera.cy:.0f}, and these are {camera.width}x{camera.height}. "
        "Give a file with its own size.",
    )


def write_camera(path: Path, camera: Camera) -> None:
    """Writes BOP's camera.json, with the distortion added."""
    write_json(path, {**vars(camera), "depth_scale": 1.0})


def guess_camera(frame: np.ndarray) -> Camera:
    """Assumes a typical field of view. That is enough to detect the part, but not to measure how far away it is."""
    height, width = frame.shape[:2]
    focal_length = max(width, height) / 2 / math.tan(math.radians(_GUESSED_FOV_DEG / 2))
    return Camera.centred(width, height, focal_length)


def check_frame_size(frame: np.ndarray, camera: Camera, name: object) -> None:
    """Refuses an image that is not of the camera's size. `name` starts the message."""
    height, width = frame.shape[:2]
    if (width, height) == (camera.width, camera.height):
        return
    if width != height and camera.has_aspect_ratio_of(height, width):
        fix = "It is turned on its side, perhaps by its EXIF tag. Turn it back."
    else:
        fix = "Use the camera file for this size."
    raise UserError(f"{name} is {width}x{height}, but the camera is for {camera.width}x{camera.height}. {fix}")


def camera_among(source: Path) -> Path | None:
    """Finds the camera file in the folder of some images. Failing that, a ROS bag is its own camera file."""
    folder = _folder_of(source)
    for name in _CAMERA_FILE_NAMES:
        if (folder / name).is_file():
            return folder / name
    return source if is_bag(source) else None


def camera_beside(source: Path, given: Path | None) -> Path:
    """Returns the `given` camera file, or else one among the images of `source`, or else one a folder higher."""
    path = given or camera_among(source) or camera_among(_folder_of(source).parent)
    if path is None:
        raise UserError(f"There is no camera.json beside {source}, and poses need intrinsics. Give them with --camera.")
    return path


def _folder_of(source: Path) -> Path:
    path, _ = split_topic(source)
    is_folder = source.is_dir() or (path.is_dir() and not is_bag(source))
    return path if is_folder else source.parent


def open_capture(source: str | int, size: Size | None) -> cv2.VideoCapture:
    """Opens a video, a stream or a live camera. A live camera is asked for `size`, and may deliver another."""
    capture = cv2.VideoCapture(source)
    if size:
        width, height = size
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture
