"""Depth images. Inside the package they are (H, W) float32 metres along z, and 0 where there is no reading."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.camera_files import stored_camera
from perception.formats.files import expecting, numbers
from perception.geometry.drawing import depth_picture

_SUFFIXES = (".png", ".tif", ".tiff")
_PLAUSIBLE_METRES = (0.02, 50)


def valid_depth(depth: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(depth) & (depth > 0), depth, 0).astype(np.float32)


def read_depth(path: Path, scale: float) -> np.ndarray:
    """16-bit counts of `scale` millimetres, or floats in metres."""
    content = np.frombuffer(path.read_bytes(), np.uint8)
    stored = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if len(content) else None
    if stored is None:
        raise UserError(f"{path} is damaged or not an image. Replace it.")
    require(
        stored.ndim == 2 and stored.dtype in (np.uint16, np.float32),
        f"{path} is not a depth image. Save one channel, as a 16-bit PNG or a float TIFF, and not as colours.",
    )
    depth = valid_depth(stored * (scale / 1000 if stored.dtype == np.uint16 else 1))
    typical = np.median(depth[depth > 0]) if depth.any() else 1
    require(
        _PLAUSIBLE_METRES[0] < typical < _PLAUSIBLE_METRES[1],
        f"{path} reads as {typical:.3g} m away. Floats must be metres, and the camera file's depth_scale must be "
        "the millimetres in one count.",
    )
    return depth


@dataclass(frozen=True)
class DepthFiles:
    """Finds the depth image that belongs to a photo."""

    scale: float
    """Millimetres in one count."""
    alone: bool
    """Whether a depth image may stand in for the photo, since colour is not used."""

    def read(self, photo: Path, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The picture and its depth. The picture is `rgb`, unless that was read from the depth image itself."""
        folders = photo.parent / "depth", photo.absolute().parent.parent / "depth"
        places = [folder / f"{photo.stem}{suffix}" for folder in folders for suffix in _SUFFIXES]
        path = next(filter(Path.is_file, places + [photo] * (self.alone and photo.suffix.lower() in _SUFFIXES)), None)
        if path is None:
            raise UserError(f"{photo} has no depth image, and the encoder needs one. Put it at {places[0]}.")
        depth = read_depth(path, self.scale)
        require(depth.shape == rgb.shape[:2], f"{path} is not the size of {photo}. Align the depth to the colour.")
        return depth_picture(depth) if path.samefile(photo) else rgb, depth


def depth_files(inputs: str, camera: Path) -> DepthFiles | None:
    """For an encoder whose `inputs` are rgb, depth or rgbd. The scale is the camera file's `depth_scale`, or 1."""
    if inputs == "rgb":
        return None
    with expecting(camera, "a depth_scale, if any, in millimetres"):
        stored = stored_camera(camera)
        values = {} if isinstance(stored, list) else {str(key).strip().lower(): it for key, it in stored.items()}
        scale = float(numbers(values.get("depth_scale", 1)))
    require(scale > 0, f"{camera}: depth_scale is {scale}. Give the millimetres in one count.")
    return DepthFiles(scale, inputs == "depth")
