"""Camera files."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.files import expecting, read_json, write_json
from perception.geometry.camera import Camera

_CONTENT = "width, height, fx, fy, cx and cy in pixels, as BOP's camera.json does"


def read_camera(path: str | Path) -> Camera:
    """BOP's camera.json, with an optional `distortion` of OpenCV's k1, k2, p1, p2 and k3."""
    return camera_from_values(read_json(Path(path)), Path(path))


def camera_from_values(stored: Any, path: Path) -> Camera:
    with expecting(path, _CONTENT):
        values = {key.strip().lower(): value for key, value in stored.items()}
        width, height, fx, fy, cx, cy = (float(values[key]) for key in ("width", "height", "fx", "fy", "cx", "cy"))
        distortion = [float(value) for value in values.get("distortion", [])]
    require(
        all(map(math.isfinite, [width, height, fx, fy, cx, cy, *distortion]))
        and min(width, height, fx, fy) > 1
        and width.is_integer()
        and height.is_integer(),
        f"{path} has an impossible size or focal length. It must hold {_CONTENT}.",
    )
    require(
        len(distortion) in (0, 4, 5),
        f"{path}: distortion has {len(distortion)} numbers. Give OpenCV's k1, k2, p1, p2 and optionally k3.",
    )
    camera = Camera(int(width), int(height), fx, fy, cx, cy)
    return replace(camera, distortion=(*distortion, *[0.0] * (5 - len(distortion))))


def write_camera(path: Path, camera: Camera) -> None:
    write_json(path, {**vars(camera), "depth_scale": 1.0})


def guess_camera(frame: np.ndarray) -> Camera:
    """A 60 degree lens. Enough to find the part in a photo, not to measure how far away it is."""
    height, width = frame.shape[:2]
    return Camera.centred(width, height, max(width, height) / 2 / math.tan(math.radians(30)))


def check_frame_size(frame: np.ndarray, camera: Camera, name: object) -> None:
    height, width = frame.shape[:2]
    require(
        (width, height) == (camera.width, camera.height),
        f"{name} is {width}x{height}, but the camera is for {camera.width}x{camera.height}. "
        "Use the camera file for this size.",
    )


def open_capture(source: str | int, size: tuple[int, int] | None) -> Any:
    """A `cv2.VideoCapture`. A live camera is asked for the width and height `size`, and may give another."""
    capture = cv2.VideoCapture(source)
    for key, value in zip((cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT), size or (), strict=False):
        capture.set(key, value)
    return capture


def camera_beside(source: Path, given: Path | None) -> Path:
    """The given camera file, or a camera.json among the images or one folder up."""
    folder = source if source.is_dir() else source.parent
    for path in [given] if given else filter(Path.is_file, [folder / "camera.json", folder.parent / "camera.json"]):
        return path
    raise UserError(f"There is no camera.json beside {source}, and poses need intrinsics. Give them with --camera.")
