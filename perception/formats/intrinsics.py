"""Finds the image size, the camera matrix and the distortion among a camera file's values, whatever their names.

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

_SIZE_KEYS = ("imagesize", "resolution", "cameraresolution", "size")
_MATRIX_KEYS = ("cameramatrix", "camk", "k", "intrinsicmatrix", "intrinsics", "mtx", "matrix")
_MODEL_KEYS = ("distortionmodel", "cameramodel", "model")
_DISTORTION_KEYS = (
    "distortion",
    "distortioncoefficients",
    "distortioncoeffs",
    "distcoeffs",
    "distcoeff",
    "dist",
    "d",
    "coeffs",
)
_COEFFICIENT_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")  # In OpenCV's order.
_FOV_DIRECTIONS = {
    "hfov": "horizontal",
    "fovx": "horizontal",
    "vfov": "vertical",
    "fovy": "vertical",
    "dfov": "diagonal",
}

_OPENCV_COEFFICIENT_COUNTS = (0, 4, 5, 8, 12, 14)
_SUPPORTED_COEFFICIENTS = 5  # k1, k2, p1, p2 and k3.
_OPENCV_MODELS = re.compile(  # The names of OpenCV's distortion model. The first alternative is no name at all.
    r"|none|pinhole|opencv|plumb.?bob|rational.?polynomial|radtan|.*(?<!inverse.)brown.?conrady"
)
_FISHEYE_MODELS = re.compile("fisheye|equidistant|kannala")

_MIN_FOV_DEG = 3.2  # Just above pi, so that an angle in radians is refused.
_MAX_FOV_DEG = 170
_MAX_FOCAL_RATIO = 1.1  # Between the focal lengths that two fields of view imply.
_MAX_SKEW = 0.002  # As a fraction of fx.


def camera_fields(stored: Any, path: Path) -> CameraFields:
    """Normalizes the keys of what `camera_files.stored_camera` returns."""
    if isinstance(stored, list):
        return {"k": stored}
    fields = {re.sub(r"[\s_-]", "", str(key).lower()): value for key, value in stored.items()}
    if fields and all(key.isdecimal() for key in fields):  # BOP's scene_camera.json has a record for each image id.
        records = list(fields.values())
        matrices = {tuple(record["cam_K"]) for record in records}
        require(len(matrices) == 1, f"{path} holds {len(matrices)} different cameras. Give a file of one.")
        return camera_fields(records[0], path)
    return fields


def stated_size(fields: CameraFields, path: Path) -> Size | None:
    """The image size that the file is for, or None if it states none."""
    sides = [_first_value(fields, "width", "imagewidth", "w"), _first_value(fields, "height", "imageheight", "h")]
    if sides == [None, None]:
        sides = _first_value(fields, *_SIZE_KEYS)
    if sides is None:
        return None
    width, height = numbers(sides, 2).tolist()
    require(
        min(width, height) > 1 and width.is_integer() and height.is_integer() and width * height <= MAX_PIXELS,
        f"{path} has an impossible size. It must hold {CAMERA_FILE_CONTENT}.",
    )
    return int(width), int(height)


def camera_matrix(fields: CameraFields, size: Size, path: Path) -> np.ndarray:
    """The (3, 3) camera matrix: from fx, fy, cx and cy, or else from a matrix, or else from a field of view."""
    if "fx" in fields:
        return _matrix_from_entries(fields)
    entries = _first_value(fields, *_MATRIX_KEYS)
    if entries is None:
        return _matrix_from_fov(fields, size, path)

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


def distortion(fields: CameraFields, path: Path) -> tuple[float, ...]:
    """OpenCV's k1, k2, p1, p2 and k3, with zeros for those that are not given. Other lens models are refused."""
    model = str(_first_value(fields, *_MODEL_KEYS) or "").lower()
    listed = _first_value(fields, *_DISTORTION_KEYS)
    if listed is None:
        listed = [fields.get(key, 0) for key in _COEFFICIENT_KEYS]
    coefficients = numbers(listed, -1)
    require(
        len(coefficients) in _OPENCV_COEFFICIENT_COUNTS,
        f"{path}: distortion has {len(coefficients)} numbers. Give OpenCV's k1, k2, p1, p2 and optionally k3.",
    )

    is_fisheye = fields.get("fisheyemodel") or _FISHEYE_MODELS.search(model)
    has_higher_terms = coefficients[_SUPPORTED_COEFFICIENTS:].any()
    # The model's name does not matter for zeros, or under this package's own key, which is always OpenCV's model.
    is_opencv_model = _OPENCV_MODELS.fullmatch(model) or not coefficients.any() or "distortion" in fields
    require(
        is_opencv_model and not is_fisheye and not has_higher_terms,
        f"{path} has a lens model ({model or 'unnamed'}) beyond OpenCV's k1, k2, p1, p2 and k3. Calibrate with "
        "`sim2real rig camera`, or undistort the photos and give their new matrix.",
    )
    padded = np.pad(coefficients, (0, _SUPPORTED_COEFFICIENTS))
    return tuple(padded[:_SUPPORTED_COEFFICIENTS].tolist())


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
    fx = float(fields["fx"])
    fy = float(fields["fy"])
    if "ppx" in fields:  # RealSense's names for the principal point.
        cx = float(fields["ppx"])
        cy = float(fields["ppy"])
    else:
        cx = float(fields["cx"])
        cy = float(fields["cy"])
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
