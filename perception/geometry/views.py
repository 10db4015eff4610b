"""Views: ideal pinhole cameras that share the real camera's centre, and so see the same scene."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import rotation_about_z, rotation_between

SIZE_MULTIPLE = 16
"""The network's coarsest stride. A view's sides are multiples of it."""


@dataclass(frozen=True)
class View:
    camera_from_view: np.ndarray
    """(3, 3) rotation."""
    lens: Camera
    """Never distorted."""

    @property
    def ray_from_pixel(self) -> np.ndarray:
        """(3, 3): a view's pixel (x, y, 1) to a direction in the real camera's frame."""
        return self.camera_from_view @ np.linalg.inv(self.lens.matrix)

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """The view's pixels (..., 2) to directions (..., 3) in the real camera's frame."""
        return self.lens.rays(pixels) @ self.camera_from_view.T

    def project(self, points: np.ndarray) -> np.ndarray:
        """Points (..., 3) in the real camera's frame to the view's pixels (..., 2)."""
        return self.lens.project(points @ self.camera_from_view)


def whole_view(camera: Camera, factor: float) -> View:
    """The whole frame resized by `factor`, padded on the right and below."""
    lens = camera.scaled(factor)
    width, height = (max(2, -(-side // SIZE_MULTIPLE)) * SIZE_MULTIPLE for side in (lens.width, lens.height))
    return View(np.eye(3), replace(lens, width=width, height=height, distortion=(0.0,) * 5))


def crop_view(centre: np.ndarray, diameter: float, size: int, span: float, roll: float = 0.0) -> View:
    """A square view turned to `centre` (3,), in which `diameter` covers the share `span` of the side."""
    rotation = rotation_between(np.array([0, 0, 1.0]), centre) @ rotation_about_z(roll)
    return View(rotation, Camera.centred(size, size, span * size * float(np.linalg.norm(centre)) / diameter))


def source_pixels(source: Camera, source_from_lens: np.ndarray, lens: Camera) -> tuple[np.ndarray, np.ndarray]:
    """x and y (H, W) float32 in `source` of each pixel of the undistorted `lens`, which is turned by (3, 3)."""
    size, distortion = (lens.width, lens.height), np.array(source.distortion)
    return cv2.initUndistortRectifyMap(source.matrix, distortion, source_from_lens.T, lens.matrix, size, cv2.CV_32FC1)


def cut_view(frame: np.ndarray, camera: Camera, view: View, fine: int = 2) -> np.ndarray:
    """The view's image, black outside, from `fine` x `fine` bilinear samples a pixel. The encoder's graph takes 2."""
    samples = cv2.remap(frame, *source_pixels(camera, view.camera_from_view, view.lens.scaled(fine)), cv2.INTER_LINEAR)
    return cv2.resize(samples, (view.lens.width, view.lens.height), interpolation=cv2.INTER_AREA)
