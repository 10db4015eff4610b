"""Reads and writes camera files, finds the one that goes with some images, and checks images against it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.console import say_once
from perception.errors import UserError, require
from perception.formats.bags import is_bag, split_topic
from perception.formats.camera_files import stored_camera
from perception.formats.files import expecting, write_json
from perception.formats.intrinsics import (
    CAMERA_FILE_CONTENT,
    Size,
    camera_fields,
    camera_matrix,
    centre_offset,
    has_intrinsics,
    is_field_of_view,
    stated_size,
)
from perception.formats.lens_models import lens_distortion
from perception.geometry.camera import Camera

_CAMERA_FILE_NAMES = (
    "camera.json",
    "camera.yaml",
    "camera.yml",
    "camera.xml",
    "camera_info.yaml",
    "cam_K.txt",
    "camera_intrinsic.json",
    "intrinsics.json",
    "intrinsics.txt",
    "K.txt",
)
_USUAL_CENTRE_OFFSET = 0.15  # As `centre_offset` measures it.
_MAX_CENTRE_OFFSET = 0.45
_MIN_FOCAL_RATIO = 0.12  # Over the image's longer side. That is a pinhole's field of view of 153 degrees.
_DEFAULT_CAMERA_NAMES = ("left", "color")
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
            self._choices = _cameras_in(self._stored, path)
            sizes = {stated_size(camera_fields(values, path), path) for values in self._choices.values()}
        self.size = sizes.pop() if len(sizes) == 1 else None

    def camera(self, size: Size | None = None) -> Camera:
        """`size` is the images' width and height. It is used only if the file states none."""
        choices = self._choices
        if self.size is None and len(choices) > 1:
            sizes = {name: stated_size(camera_fields(values, self.path), self.path) for name, values in choices.items()}
            choices = {name: choices[name] for name in choices if sizes[name] in (size, None)} or choices
        defaults = [name for name in choices if name.lower().startswith(_DEFAULT_CAMERA_NAMES)]
        names = defaults or list(choices)
        require(
            all(choices[name] == choices[names[0]] for name in names),
            f"{self.path} has the cameras {', '.join(choices)}. Name one, as in '{self.path}#{names[0]}'.",
        )
        return camera_from_values(choices[names[0]], self.path, size)


def _cameras_in(stored: Any, path: Path) -> dict[str, Any]:
    """A file's cameras by name, or only the one that `FILE#NAME` names."""
    is_single = not isinstance(stored, dict) or has_intrinsics(stored) or all(str(key).isdecimal() for key in stored)
    cameras = {} if is_single else {str(name): values for name, values in stored.items() if has_intrinsics(values)}
    if not cameras or set(cameras) == {"camera"}:
        return {"": stored}
    _, name = split_topic(path)
    require(not name or name in cameras, f"{path} names no camera of that file, which has {', '.join(cameras)}.")
    return {name: cameras[name]} if name else cameras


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
        pinhole = Camera.from_matrix(camera_matrix(fields, size, path), width, height)
        require(float(fields.get("binningx", 0)) <= 1, f"{path} is for binned images. Calibrate at their own size.")
        if not is_field_of_view(fields):
            check_plausible(pinhole, path, states_size=size_in_file is not None)
        return replace(pinhole, distortion=lens_distortion(fields, pinhole, path))


def check_plausible(camera: Camera, source: object, states_size: bool = True, warns: bool = True) -> None:
    """Refuses intrinsics that cannot be those of images of their size. `source` starts the message.

    If the source states no size, the principal point is the only sign that it is for other images.
    """
    focal = min(camera.fx, camera.fy)
    require(
        focal > 1,
        f"{source} has an impossible focal length. If the camera was never calibrated, run `sim2real rig camera`.",
    )
    require(
        focal > _MIN_FOCAL_RATIO * max(camera.width, camera.height),
        f"{source} has a focal length of {focal:g}, for images of {camera.width}x{camera.height}. Give it in pixels: "
        "the millimetres, times the image's width over the sensor's.",
    )
    offset = centre_offset(camera)
    centre = f"{source} is centred on {camera.cx:.0f}, {camera.cy:.0f}"
    require(
        max(camera.cx, camera.cy) > 1,
        f"{centre}, which is the image's corner. Give cx and cy in pixels from there, about half the image's sides.",
    )
    mismatch = (
        f"{centre}, so it looks made for images of about {2 * camera.cx:.0f}x{2 * camera.cy:.0f}, and these are "
        f"{camera.width}x{camera.height}."
    )
    max_offset = _MAX_CENTRE_OFFSET if states_size else _USUAL_CENTRE_OFFSET
    require(offset < max_offset, f"{mismatch} Give a file with its own size.")
    if warns and offset >= _USUAL_CENTRE_OFFSET:
        say_once(f"Warning: {mismatch} Unless they are crops, distances will be wrong.")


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
