"""Pinhole cameras in OpenCV's convention: x right, y down, z forward, and integer coordinates at pixel centres."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import cv2
import numpy as np

NO_DISTORTION = (0.0, 0.0, 0.0, 0.0, 0.0)

# At most 100 iterations, or an error of 1e-4. OpenCV's default of five leaves a wide-angle lens several pixels off.
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-4)


@dataclass(frozen=True)
class Camera:
    """Intrinsics in pixels, for images of one size."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = NO_DISTORTION
    """OpenCV's k1, k2, p1, p2, k3, which the rational model follows with k4, k5, k6."""

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, width: int, height: int, distortion: Sequence[float] = NO_DISTORTION
    ) -> Self:
        """Takes the intrinsic matrix K as (3, 3), or as its nine values row by row. Skew is ignored."""
        (fx, _, cx), (_, fy, cy), _ = np.reshape(matrix, (3, 3)).tolist()
        return cls(width, height, fx, fy, cx, cy, tuple(distortion))

    @classmethod
    def centred(cls, width: int, height: int, focal: float) -> Self:
        """An ideal camera with square pixels, whose principal point is the middle of the image."""
        return cls(width, height, fx=focal, fy=focal, cx=(width - 1) / 2, cy=(height - 1) / 2)

    @property
    def matrix(self) -> np.ndarray:
        """The intrinsic matrix K (3, 3)."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def window(self, left: int, top: int, width: int, height: int) -> "Camera":
        """Returns the intrinsics of a rectangle that is cut from the image."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def scaled(self, factor: float) -> Self:
        """Returns the intrinsics of the same image, resized by `factor`."""
        return replace(
            self,
            width=round(self.width * factor),
            height=round(self.height * factor),
            fx=self.fx * factor,
            fy=self.fy * factor,
            cx=(self.cx + 0.5) * factor - 0.5,
            cy=(self.cy + 0.5) * factor - 0.5,
        )

    def upside_down(self) -> Self:
        """Returns the intrinsics of the same image, turned by half a turn."""
        k1, k2, p1, p2, *others = self.distortion
        distortion = (k1, k2, -p1, -p2, *others)
        return replace(self, cx=self.width - 1 - self.cx, cy=self.height - 1 - self.cy, distortion=distortion)

    def has_aspect_ratio_of(self, width: int, height: int) -> bool:
        """Whether an image of that size has this camera's aspect ratio, up to rounding."""
        return abs(width * self.height - height * self.width) <= max(self.width, self.height, width, height)

    def resized(self, width: int, height: int) -> Self:
        """Returns the intrinsics of the same image at another size. Distortion acts on rays, so it does not change."""
        scale_x = width / self.width
        scale_y = height / self.height
        return replace(
            self,
            width=width,
            height=height,
            fx=self.fx * scale_x,
            fy=self.fy * scale_y,
            cx=self.cx * scale_x + (scale_x - 1) / 2,
            cy=self.cy * scale_y + (scale_y - 1) / 2,
        )

    def project(self, points: np.ndarray) -> np.ndarray:
        """Projects points (..., 3) in the camera frame to pixels (..., 2)."""
        if any(self.distortion):
            flat = np.asarray(points, float).reshape(-1, 1, 3)
            pixels, _ = cv2.projectPoints(flat, np.zeros(3), np.zeros(3), self.matrix, np.array(self.distortion))
            return pixels.reshape(*points.shape[:-1], 2)
        pixels = np.empty((*points.shape[:-1], 2))  # Filled by column, since numpy is slow along a short last axis.
        pixels[..., 0] = points[..., 0] / points[..., 2] * self.fx + self.cx
        pixels[..., 1] = points[..., 1] / points[..., 2] * self.fy + self.cy
        return pixels

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """Back-projects pixels (..., 2) to rays (..., 3) in the camera frame, with z = 1."""
        if any(self.distortion):
            flat = np.asarray(pixels, float).reshape(-1, 1, 2)
            undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 has merged the two.
            distortion = np.array(self.distortion)
            normalized = undistort(flat, self.matrix, distortion, R=None, P=None, criteria=_UNDISTORT_CRITERIA)
            normalized = normalized.reshape(pixels.shape)
        else:
            normalized = (pixels - np.array([self.cx, self.cy])) / (self.fx, self.fy)
        return np.concatenate([normalized, np.ones_like(normalized[..., :1])], axis=-1)


def valid_depth(depth: np.ndarray) -> np.ndarray:
    """Converts to float32, with 0 in place of every value that is negative, infinite or NaN."""
    return np.where(np.isfinite(depth) & (depth > 0), depth, 0).astype(np.float32)


@lru_cache(maxsize=8)
def pixel_centres(shape: tuple[int, ...], stride: int = 1) -> np.ndarray:
    """Returns the image coordinates (*shape, 2), x first, of the pixel centres of a feature map with that stride.

    The result is cached, and so read-only.
    """
    rows, columns = shape
    indices = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1)
    centres = indices * stride + (stride - 1) / 2
    centres.flags.writeable = False
    return centres
