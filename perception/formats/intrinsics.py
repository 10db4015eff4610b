"""Finds the image size and the camera matrix among a camera file's values, whatever their names.

The functions raise KeyError, TypeError or ValueError for a missing or malformed value, so call them inside
`files.expecting`. They take the file's `path` only to name it in messages.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.formats.camera_tools import from_matlab
from perception.formats.files import numbers
from perception.geometry.camera import Camera

Size = tuple[int, int]
"""A width and a height, in pixels."""

CameraFields = Mapping[str, Any]
"""A camera file's values. The keys are in lower case, without spaces, hyphens or underscores."""

MAX_PIXELS = 120_000_000
"""The limit on the size of any image."""

CAMERA_FILE_CONTENT = (
    "width, height, fx, fy, cx and cy in pixels, as BOP's camera.json does; or a camera matrix, or an hfov"
)
"""Completes the sentence "It must hold ..." in messages."""

_SIZE_KEYS = ("imagesize", "resolution", "cameraresolution", "size", "dim", "imageshape")
_MATRIX_KEYS = ("cameramatrix", "camk", "k", "intrinsicmatrix", "intrinsics", "intrinsic", "mtx", "matrix", "cammatrix")
_GROUP_KEYS = ("intrinsics", "intrinsic", "camera", "distortion", "distortioncoefficients")
_PLAIN_KEYS = {"flx": "fx", "fly": "fy", "ppx": "cx", "ppy": "cy"}  # Nerfstudio's and RealSense's names.
_ENTRY_KEYS = ("fx", "fy", "cx", "cy")
_FOV_DIRECTIONS = {
    "hfov": "horizontal",
    "fovx": "horizontal",
    "vfov": "vertical",
    "fovy": "vertical",
    "dfov": "diagonal",
}

_MIN_FOV_DEG = 3.2  # Just above pi, so that an angle in radians is refused.
_MAX_FOV_DEG = 170
_MAX_FOCAL_RATIO = 1.1  # Between the focal lengths that two fields of view imply.
_MAX_SKEW = 0.002  # As a fraction of fx.


def camera_fields(stored: Any, path: Path) -> CameraFields:
    """Normalizes the keys of what `camera_files.stored_camera` returns."""
    if isinstance(stored, list):
        return {"k": stored}
    fields = _normalized(stored)
    for key in _GROUP_KEYS:  # Such as {"intrinsics": {"fx": ...}}.
        if isinstance(fields.get(key), Mapping) and "data" not in fields[key]:
            group = _normalized(fields.pop(key))
            fields = group | fields
    if fields and all(key.isdecimal() for key in fields):  # BOP's scene_camera.json has a record for each image id.
        records = list(fields.values())
        matrices = {tuple(record["cam_K"]) for record in records}
        require(len(matrices) == 1, f"{path} holds {len(matrices)} different cameras. Give a file of one.")
        return camera_fields(records[0], path)
    return from_matlab(fields)


def _normalized(values: Mapping[Any, Any]) -> dict[str, Any]:
    keys = [re.sub(r"[\s_-]", "", str(key).lower()) for key in values]
    return {_PLAIN_KEYS.get(key, key): value for key, value in zip(keys, values.values(), strict=True)}


def has_intrinsics(stored: Any) -> bool:
    """Whether a value is a mapping that describes one camera."""
    return isinstance(stored, Mapping) and not {"fx", *_MATRIX_KEYS}.isdisjoint(_normalized(stored))


def stated_size(fields: CameraFields, path: Path) -> Size | None:
    """The image size that the file is for, or None if it states none."""
    sides = [_first_value(fields, "width", "imagewidth", "w"), _first_value(fields, "height", "imageheight", "h")]
    is_listed = all(side is None for side in sides)
    if is_listed:
        sides = _first_value(fields, *_SIZE_KEYS)
    if sides is None:
        return None
    width, height = numbers(sides[:2] if np.shape(sides) == (3,) else sides, 2).tolist()  # An array's shape has three.
    require(
        min(width, height) > 1 and width.is_integer() and height.is_integer() and width * height <= MAX_PIXELS,
        f"{path} has an impossible size. It must hold {CAMERA_FILE_CONTENT}.",
    )
    size = (int(width), int(height))
    if is_listed:  # A list may have either first, and the principal point shows which.
        matrix = camera_matrix(fields, size, path)
        if (
            centre_offset(Camera.from_matrix(matrix, size[1], size[0]))
            < centre_offset(Camera.from_matrix(matrix, *size)) / 2
        ):
            return size[1], size[0]
    return size


def centre_offset(camera: Camera) -> float:
    """Of the principal point from the image's middle, as a fraction of the image's side."""
    return max(abs(camera.cx / camera.width - 0.5), abs(camera.cy / camera.height - 0.5))


def is_field_of_view(fields: CameraFields) -> bool:
    return "fx" not in fields and _first_value(fields, *_MATRIX_KEYS) is None


def camera_matrix(fields: CameraFields, size: Size, path: Path) -> np.ndarray:
    """The (3, 3) camera matrix: from fx, fy, cx and cy, or else from a matrix, or else from a field of view."""
    if "fx" in fields:
        return _matrix_from_entries(fields)
    if is_field_of_view(fields):
        return _matrix_from_fov(fields, size, path)
    entries = _first_value(fields, *_MATRIX_KEYS)
    if np.size(entries) == len(_ENTRY_KEYS):  # As Kalibr lists them.
        return _matrix_from_entries(dict(zip(_ENTRY_KEYS, np.ravel(entries), strict=True)))
    require(
        fields.get("cameramodel", "pinhole") not in ("omni", "ds", "eucm"),
        f"{path} has Kalibr's {fields.get('cameramodel')} model. Calibrate with pinhole-radtan or pinhole-equi.",
    )

    matrix = numbers(entries, 3, 3)
    if matrix[2, :2].any():  # Open3D and MATLAB store it by columns.
        matrix = matrix.T
    has_fixed_entries = np.allclose([matrix[1, 0], *matrix[2]], (0, 0, 0, 1))
    has_no_skew = abs(matrix[0, 1]) <= _MAX_SKEW * abs(matrix[0, 0])
    require(
        has_fixed_entries and has_no_skew,
        f"{path} is not a camera matrix. Give the rows fx 0 cx, 0 fy cy and 0 0 1.",
    )
    return matrix


def _first_value(fields: CameraFields, *keys: str) -> Any:
    """The value of the first key that has one, or None."""
    for key in keys:
        value = fields.get(key)
        if isinstance(value, Mapping):  # ROS and OpenCV store an array as its rows, cols and data.
            return value["data"]
        if value is not None:
            return value
    return None


def _matrix_from_entries(fields: CameraFields) -> np.ndarray:
    fx, fy, cx, cy = (float(fields[key]) for key in _ENTRY_KEYS)
    return numbers([fx, 0, cx, 0, fy, cy, 0, 0, 1], 3, 3)


def _matrix_from_fov(fields: CameraFields, size: Size, path: Path) -> np.ndarray:
    """The matrix of a camera with square pixels, whose principal point is the image's centre."""
    degrees = {
        direction: float(str(fields[key]).rstrip("° deg"))
        for key, direction in _FOV_DIRECTIONS.items()
        if key in fields
    }
    if not degrees:
        require(
            "fov" not in fields,
            f"{path} does not say which way its fov is measured. Give hfov, vfov or dfov. Webcams' makers quote dfov.",
        )
        raise KeyError("fx")  # The file has no intrinsics in any form, so ask for the plainest.
    require(
        all(_MIN_FOV_DEG < angle < _MAX_FOV_DEG for angle in degrees.values()),
        f"{path}: give the field of view in degrees, from 4 to {_MAX_FOV_DEG}.",
    )

    width, height = size
    extents = {"horizontal": width, "vertical": height, "diagonal": math.hypot(width, height)}
    focal_lengths = [extents[direction] / 2 / math.tan(math.radians(angle) / 2) for direction, angle in degrees.items()]
    require(
        max(focal_lengths) < _MAX_FOCAL_RATIO * min(focal_lengths),
        f"{path}: those angles do not suit an image of {width}x{height}, which may be a crop. Give only one.",
    )
    return Camera.centred(width, height, float(np.mean(focal_lengths))).matrix
