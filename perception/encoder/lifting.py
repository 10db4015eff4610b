"""Turns keypoints in an image into points in a camera's mount frame, by the camera's calibration."""

import numpy as np
import torch
from torch import Tensor

from perception.formats.workcell_labels import WorkcellCamera, WorkcellInfo
from perception.geometry.camera import Camera

_UNDISTORT_ITERATIONS = 10
_RATIONAL_ITERATIONS = 40  # It may stand for a fisheye lens, in whose corners the iteration is slow.
_MIN_DEPRESSION = np.radians(15)  # Along a flatter line of sight, a height says little about the distance.
_MIN_DESCENT = 0.05  # Of a ray, per metre of depth. One that misses the table then ends far away, and not behind.


def lift_keypoints(
    pixels: Tensor, heights: Tensor, depths: Tensor, workcell: WorkcellInfo, camera_index: int
) -> Tensor:
    """Returns (N, K, 3) metres in the camera's mount frame, for keypoints (N, K, 2) in pixels.

    From a fixed camera that looks down, a ray is followed to its point's height, which is far easier to estimate than
    its depth. From any other, it is followed to the depth.

    Args:
        heights: (N, K) metres along the base frame's z.
        depths: (N, K) metres along the camera's z.
    """
    mounted = workcell.cameras[camera_index]
    mount_from_camera = pixels.new_tensor(mounted.mount_from_camera.tolist())
    origin = mount_from_camera[:3, 3]
    directions = _rays(pixels, mounted.camera) @ mount_from_camera[:3, :3].T
    if _looks_down(mounted, workcell):
        depths = (origin[2] - heights) / (-directions[..., 2]).clamp(min=_MIN_DESCENT)
    return origin + directions * depths[..., None]


def _looks_down(mounted: WorkcellCamera, workcell: WorkcellInfo) -> bool:
    if mounted.link is not None:
        return False
    region_middle = np.append(workcell.region.mean(axis=0), workcell.table_height)
    to_camera = mounted.mount_from_camera[:3, 3] - region_middle
    return bool(to_camera[2] > np.sin(_MIN_DEPRESSION) * np.linalg.norm(to_camera))


def _rays(pixels: Tensor, camera: Camera) -> Tensor:
    """As `Camera.rays`, in operations that can be exported."""
    distorted_x = (pixels[..., 0] - camera.cx) / camera.fx
    distorted_y = (pixels[..., 1] - camera.cy) / camera.fy
    x = distorted_x
    y = distorted_y
    if any(camera.distortion):
        k1, k2, p1, p2, k3, *denominator = camera.distortion
        for _ in range(_RATIONAL_ITERATIONS if denominator else _UNDISTORT_ITERATIONS):
            squared_radius = x * x + y * y
            radial = 1 + squared_radius * (k1 + squared_radius * (k2 + squared_radius * k3))
            if denominator:
                k4, k5, k6 = denominator
                radial = radial / (1 + squared_radius * (k4 + squared_radius * (k5 + squared_radius * k6)))
            tangential_x = 2 * p1 * x * y + p2 * (squared_radius + 2 * x * x)
            tangential_y = 2 * p2 * x * y + p1 * (squared_radius + 2 * y * y)
            x = (distorted_x - tangential_x) / radial
            y = (distorted_y - tangential_y) / radial
    return torch.stack([x, y, torch.ones_like(x)], dim=-1)
