"""Views: virtual pinhole cameras at the real camera's optical centre, which are rotated and have their own intrinsics.

A view's image is a homography of the undistorted frame. A crop is a view that faces the part, so that the part's
appearance in it does not depend on where it is in the frame.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from perception.geometry.camera import NO_DISTORTION, Camera, pixel_centres
from perception.geometry.poses import rigid, rotation_about_z, rotation_between

SIZE_MULTIPLE = 16
"""The network's coarsest stride. A view's sides are multiples of it."""
_MAX_PINHOLE_SIDES = 4  # Over the real image's. Towards 90 degrees from its axis, a pinhole's grows without limit.


@dataclass(frozen=True)
class View:
    """A virtual camera that shares the real camera's optical centre."""

    camera_from_view: np.ndarray
    """(3, 3) rotation."""
    intrinsics: Camera
    """The view's intrinsics. They never have distortion."""

    @property
    def view_from_camera(self) -> np.ndarray:
        """(4, 4) which takes a pose from the real camera's frame to the view's."""
        return rigid(self.camera_from_view.T)

    @property
    def ray_from_pixel(self) -> np.ndarray:
        """The matrix (3, 3) that takes a pixel (x, y, 1) of the view to a ray in the real camera's frame."""
        return self.camera_from_view @ np.linalg.inv(self.intrinsics.matrix)

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """Back-projects the view's pixels (..., 2) to rays (..., 3) in the real camera's frame."""
        return self.intrinsics.rays(pixels) @ self.camera_from_view.T

    def project(self, points: np.ndarray) -> np.ndarray:
        """Projects points (..., 3) in the real camera's frame to the view's pixels (..., 2)."""
        return self.intrinsics.project(points @ self.camera_from_view)


def _padded(side: int) -> int:
    return max(2, math.ceil(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE


def whole_view(camera: Camera, factor: float) -> View:
    """Returns the view of the whole frame, resized by `factor`, and padded on the right and below."""
    scaled = camera.scaled(factor)
    intrinsics = replace(scaled, width=_padded(scaled.width), height=_padded(scaled.height), distortion=NO_DISTORTION)
    return View(np.eye(3), intrinsics)


def crop_view(centre: np.ndarray, diameter: float, size: int, span: float, roll: float = 0.0) -> View:
    """Returns the view of a square crop around a part.

    Args:
        centre: (3,) the point in the camera frame that the view faces, in metres.
        diameter: The part's diameter, in metres.
        size: The crop's side, in pixels.
        span: The fraction of that side which the diameter covers.
        roll: The rotation about the view's optical axis, in radians.
    """
    camera_from_view = rotation_between(np.array([0, 0, 1.0]), centre) @ rotation_about_z(roll)
    distance = float(np.linalg.norm(centre))
    focal = span * size * distance / diameter
    return View(camera_from_view, Camera.centred(size, size, focal))


def pinhole_around(views: Sequence[View], camera: Camera) -> Camera:
    """A camera without distortion, with the focal lengths of `camera`, whose image just holds the views."""
    pinhole = replace(camera, distortion=NO_DISTORTION)
    corners = []
    for view in views:
        size = (view.intrinsics.width, view.intrinsics.height)
        corners.append(view.rays(np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * size - 0.5))
    rays = np.maximum(np.concatenate(corners), (-np.inf, -np.inf, 1e-3))
    max_side = _MAX_PINHOLE_SIDES * max(camera.width, camera.height)
    pixels = pinhole.project(rays).clip(-max_side / 2 + camera.cx, max_side / 2 + camera.cx)
    left, top = (np.floor(pixels.min(axis=0)).astype(int) - 1).tolist()
    right, bottom = (np.ceil(pixels.max(axis=0)).astype(int) + 2).tolist()
    return pinhole.window(left, top, right - left, bottom - top)


def source_pixels(source: Camera, source_from_target: np.ndarray, target: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Returns the maps with which `cv2.remap` warps an image of the camera `source` to the undistorted `target`.

    They are the x and the y (H, W) float32 in `source` of each pixel of `target`. The two cameras differ by the
    rotation `source_from_target` (3, 3).
    """
    distortion = np.array(source.distortion)
    size = (target.width, target.height)
    return cv2.initUndistortRectifyMap(
        source.matrix, distortion, source_from_target.T, target.matrix, size, cv2.CV_32FC1
    )


def cut_view(frame: np.ndarray, camera: Camera, view: View, supersampling: int = 2) -> np.ndarray:
    """Resamples a frame to the view's image, which is black outside the frame.

    Each pixel is the mean of `supersampling` x `supersampling` bilinear samples. The encoder's graph uses 2.
    """
    map_x, map_y = source_pixels(camera, view.camera_from_view, view.intrinsics.scaled(supersampling))
    samples = cv2.remap(frame, map_x, map_y, cv2.INTER_LINEAR)
    return cv2.resize(samples, (view.intrinsics.width, view.intrinsics.height), interpolation=cv2.INTER_AREA)


def cut_depth(depth: np.ndarray, camera: Camera, view: View) -> np.ndarray:
    """Resamples a depth image, without blending across its edges, to float32 metres along the view's own axis."""
    map_x, map_y = source_pixels(camera, view.camera_from_view, view.intrinsics)
    rays_in_camera = view.rays(pixel_centres(map_x.shape))
    return (cv2.remap(depth, map_x, map_y, cv2.INTER_NEAREST) / rays_in_camera[..., 2]).astype(np.float32)
