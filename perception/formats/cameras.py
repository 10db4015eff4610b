"""Intrinsics, from whichever names a file gives them."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.bags import is_bag
from perception.formats.camera_files import stored_camera
from perception.formats.files import expecting, numbers, write_json
from perception.geometry.camera import Camera

Size = tuple[int, int]
"""A width and a height."""
MAX_PIXELS = 120_000_000
_CONTENT = "width, height, fx, fy, cx and cy in pixels, as BOP's camera.json does; or a camera matrix, or an hfov"
# Names are compared in lower case, and without their underscores.
_MATRIX = ("cameramatrix", "camk", "k", "intrinsicmatrix", "intrinsics", "mtx", "matrix")
_DISTORTION = (
    "distortion",
    "distortioncoefficients",
    "distortioncoeffs",
    "distcoeffs",
    "distcoeff",
    "dist",
    "d",
    "coeffs",
)
_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_SIZES = ("imagesize", "resolution", "cameraresolution", "size")
_ANGLES = {"hfov": "h", "fovx": "h", "vfov": "v", "fovy": "v", "dfov": "d"}
_PINHOLES = re.compile(r"|none|pinhole|opencv|plumb.?bob|rational.?polynomial|radtan|.*(?<!inverse.)brown.?conrady")
_OFF_CENTRE = 0.15  # Of an image's side.
_BESIDE = ("camera.json", "camera.yaml", "camera.yml", "camera.xml", "camera_info.yaml")


def _named(stored: Any, path: Path) -> dict[str, Any]:
    if isinstance(stored, list):
        return {"k": stored}
    values = {re.sub(r"[\s_-]", "", str(key).lower()): value for key, value in stored.items()}
    if values and all(key.isdecimal() for key in values):  # BOP's scene_camera.json.
        lenses = {tuple(it["cam_K"]) for it in values.values()}
        require(len(lenses) == 1, f"{path} holds {len(lenses)} different cameras. Give a file of one.")
        return _named(next(iter(values.values())), path)
    return values


def _first(values: Mapping[str, Any], *names: str) -> Any:
    found = next((values[name] for name in names if values.get(name) is not None), None)
    return found["data"] if isinstance(found, Mapping) else found


def _stated_size(values: Mapping[str, Any], path: Path) -> Size | None:
    sides = [_first(values, side, f"image{side}", side[0]) for side in ("width", "height")]
    if sides == [None, None] and (sides := _first(values, *_SIZES)) is None:
        return None
    width, height = numbers(sides, 2).tolist()
    require(
        min(width, height) > 1 and width.is_integer() and height.is_integer() and width * height <= MAX_PIXELS,
        f"{path} has an impossible size. It must hold {_CONTENT}.",
    )
    return int(width), int(height)


def _distortion(values: Mapping[str, Any], path: Path) -> tuple[float, ...]:
    model = str(_first(values, "distortionmodel", "cameramodel", "model") or "").lower()
    listed = _first(values, *_DISTORTION)
    terms = numbers([values.get(it, 0) for it in _TERMS] if listed is None else listed, -1)
    require(
        len(terms) in (0, 4, 5, 8, 12, 14),
        f"{path}: distortion has {len(terms)} numbers. Give OpenCV's k1, k2, p1, p2 and optionally k3.",
    )
    fisheye = values.get("fisheyemodel") or re.search("fisheye|equidistant|kannala", model)
    require(
        not fisheye
        and not terms[5:].any()
        and (_PINHOLES.fullmatch(model) or not terms.any() or "distortion" in values),
        f"{path} has a lens model ({model or 'unnamed'}) beyond OpenCV's k1, k2, p1, p2 and k3. Calibrate with "
        "`sim2real rig camera`, or undistort the photos and give their new matrix.",
    )
    return tuple(np.pad(terms, (0, 5))[:5].tolist())


def _from_angle(values: Mapping[str, Any], size: Size, path: Path) -> np.ndarray:
    sides = {"h": size[0], "v": size[1], "d": math.hypot(*size)}
    angles = {side: float(str(values[name]).rstrip("° deg")) for name, side in _ANGLES.items() if name in values}
    require(
        angles or "fov" not in values,
        f"{path} does not say which way its fov is measured. Give hfov, vfov or dfov. Webcams' makers quote dfov.",
    )
    if not angles:
        raise KeyError("fx")
    require(all(3.2 < it < 170 for it in angles.values()), f"{path}: give the field of view in degrees, from 4 to 170.")
    focal = {side: sides[side] / 2 / math.tan(math.radians(it) / 2) for side, it in angles.items()}
    require(
        max(focal.values()) < 1.1 * min(focal.values()),
        f"{path}: those angles do not suit an image of {size[0]}x{size[1]}, which may be a crop. Give only one.",
    )
    return Camera.centred(*size, float(np.mean(list(focal.values())))).matrix


def _matrix(values: Mapping[str, Any], size: Size, path: Path) -> np.ndarray:
    if "fx" in values:
        fx, fy, cx, cy = (
            float(values[key]) for key in ("fx", "fy", *(("ppx", "ppy") if "ppx" in values else ("cx", "cy")))
        )
        return numbers([fx, 0, cx, 0, fy, cy, 0, 0, 1], 3, 3)
    if (listed := _first(values, *_MATRIX)) is None:
        return _from_angle(values, size, path)
    matrix = numbers(listed, 3, 3)
    matrix = matrix.T if matrix[2, :2].any() else matrix  # Open3D and MATLAB store it by columns.
    require(
        np.allclose([*matrix[1:, 0], *matrix[2, 1:]], (0, 0, 0, 1)) and abs(matrix[0, 1]) <= 0.002 * abs(matrix[0, 0]),
        f"{path} is not a camera matrix. Give the rows fx 0 cx, 0 fy cy and 0 0 1.",
    )
    return matrix


def read_camera(path: str | Path, size: Size | None = None) -> Camera:
    """`size` is the images' width and height, for a file that does not state them."""
    return camera_from_values(stored_camera(Path(path)), Path(path), size)


def states_size(path: Path) -> bool:
    with expecting(path, _CONTENT):
        return _stated_size(_named(stored_camera(path), path), path) is not None


def camera_from_values(stored: Any, path: Path, size: Size | None = None) -> Camera:
    with expecting(path, _CONTENT):
        values = _named(stored, path)
        stated = _stated_size(values, path)
        if (size := stated or size) is None:
            raise UserError(f"{path} does not say which image size it is for. It must hold {_CONTENT}, with that size.")
        camera = Camera.from_matrix(_matrix(values, size, path), *size, _distortion(values, path))
        require(float(values.get("binningx", 0)) <= 1, f"{path} is for binned images. Calibrate at their own size.")
    require(
        min(camera.fx, camera.fy) > 1,
        f"{path} has an impossible focal length. If the camera was never calibrated, run `sim2real rig camera`.",
    )
    require(
        stated or max(abs(camera.cx / size[0] - 0.5), abs(camera.cy / size[1] - 0.5)) < _OFF_CENTRE,
        f"{path} is centred on {camera.cx:.0f}, {camera.cy:.0f}, so it looks made for images of about "
        f"{2 * camera.cx:.0f}x{2 * camera.cy:.0f}, and these are {size[0]}x{size[1]}. Give a file with its own size.",
    )
    return camera


def write_camera(path: Path, camera: Camera) -> None:
    write_json(path, {**vars(camera), "depth_scale": 1.0})


def guess_camera(frame: np.ndarray) -> Camera:
    """A 60 degree lens. Enough to find the part in a photo, not to measure how far away it is."""
    height, width = frame.shape[:2]
    return Camera.centred(width, height, max(width, height) / 2 / math.tan(math.radians(30)))


def check_frame_size(frame: np.ndarray, camera: Camera, name: object) -> None:
    height, width = frame.shape[:2]
    turned = width != height and camera.has_shape_of(height, width)
    require(
        (width, height) == (camera.width, camera.height),
        f"{name} is {width}x{height}, but the camera is for {camera.width}x{camera.height}. "
        + (
            "It is turned on its side, perhaps by its EXIF tag. Turn it back."
            if turned
            else "Use the camera file for this size."
        ),
    )


def camera_among(source: Path) -> Path | None:
    """The camera file among a source's images. A bag has its own."""
    folder = source if source.is_dir() else source.parent
    return next((folder / it for it in _BESIDE if (folder / it).is_file()), source if is_bag(source) else None)


def camera_beside(source: Path, given: Path | None) -> Path:
    """The given camera file, or one among the images or one folder up."""
    found = given or camera_among(source) or camera_among((source if source.is_dir() else source.parent).parent)
    if found is None:
        raise UserError(f"There is no camera.json beside {source}, and poses need intrinsics. Give them with --camera.")
    return found


def open_capture(source: str | int, size: Size | None) -> Any:
    """A `cv2.VideoCapture`. A live camera is asked for `size`, and may give another."""
    capture = cv2.VideoCapture(source)
    for key, value in zip((cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT), size or (), strict=False):
        capture.set(key, value)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture
