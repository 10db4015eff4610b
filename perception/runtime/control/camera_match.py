"""The real camera against the one that a pixel policy was trained with: its lens is corrected, and its pose checked."""

import itertools
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from perception.formats.calibrations import Calibration
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert, transform
from perception.runtime.control.onnx_policy import OpenPolicy

MAX_APPARENT_SHIFT = 0.01
"""Metres by which a moved camera may displace the part, before the user is warned."""
MAX_SAFE_SHIFT = 0.05
"""Metres by which the camera or the part's apparent position may have moved, before the arm may not move."""
MAX_SAFE_TURN_DEG = 5.0

_LENS_TOLERANCE = 0.1  # Pixels of the encoder's input.
_WRIST_CAMERA_RANGE = 0.15  # Metres from a camera on the arm to the part, about when it matters most.


class CameraDisplacement(NamedTuple):
    description: str
    """How far the camera has moved, what follows from that, and what to do."""
    is_unsafe: bool
    """Whether the policy must not move the arm."""


def match_intrinsics(
    rgb: np.ndarray, depth: np.ndarray | None, camera: Camera, trained: Camera
) -> tuple[np.ndarray, np.ndarray | None]:
    """Resamples an image (H, W, 3) and its depth (H, W) from `camera` to the `trained` intrinsics, at the same size."""
    source_pixels = _source_pixels(camera, trained)
    if source_pixels is None:
        # A driver may reuse its buffer while the policy is still reading.
        return rgb.copy(), None if depth is None else depth.copy()
    rgb = cv2.remap(rgb, source_pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    if depth is not None:
        depth = cv2.remap(depth.astype(np.float32), source_pixels, None, cv2.INTER_NEAREST)
    return rgb, depth


@lru_cache(maxsize=8)
def _source_pixels(camera: Camera, trained: Camera) -> np.ndarray | None:
    """Where (H, W, 2) `camera` shows each pixel of the trained one. None if the two hardly differ."""
    pixels = pixel_centres((camera.height, camera.width))
    source_pixels = camera.project(trained.resized(camera.width, camera.height).rays(pixels))
    largest_shift = np.abs(source_pixels - pixels).max() * trained.width / camera.width
    return source_pixels.astype(np.float32) if largest_shift > _LENS_TOLERANCE else None


def camera_displacement(policy: OpenPolicy, camera_index: int, calibration: Calibration) -> CameraDisplacement | None:
    """Says how far a camera is from its pose in training, if that matters. The policy's graph holds that pose."""
    trained = policy.cameras[camera_index]
    trained_pose = np.array(trained["mount_from_camera"])
    trained_from_actual = invert(trained_pose) @ calibration.mount_from_camera
    if trained["link"]:
        points = np.array([[0, 0, _WRIST_CAMERA_RANGE]])
    else:
        points = transform(invert(calibration.mount_from_camera), _region_corners(policy))
    apparent_shift = np.linalg.norm(transform(trained_from_actual, points) - points, axis=1).max()
    distance = np.linalg.norm(trained_from_actual[:3, 3])
    degrees = np.degrees(np.linalg.norm(cv2.Rodrigues(trained_from_actual[:3, :3])[0]))
    is_unsafe = bool(max(distance, apparent_shift) > MAX_SAFE_SHIFT or degrees > MAX_SAFE_TURN_DEG)
    if apparent_shift <= MAX_APPARENT_SHIFT and not is_unsafe:
        return None

    name = f"Camera {camera_index}" if len(policy.cameras) > 1 else "The camera"
    description = (
        f"{name} is {distance * 100:.1f} cm and {degrees:.1f} degrees from where the policy was trained with it, so "
        f"the part will seem about {apparent_shift * 100:.1f} cm from where it is. A pixel policy cannot correct for "
        "that. Move the camera back, or train again with the mount that `sim2real rig handeye` printed."
    )
    return CameraDisplacement(description, is_unsafe)


def _region_corners(policy: OpenPolicy) -> np.ndarray:
    """The corners (4, 3) of the part's region on the table, in the base frame."""
    workcell = policy.metadata["cell"]
    assert workcell
    xs, ys = np.transpose(workcell["region"])
    return np.array(list(itertools.product(xs, ys, [workcell["config"]["table_height"]])))
