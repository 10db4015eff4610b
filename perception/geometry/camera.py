"""Pinhole cameras in OpenCV's convention: x right, y down, z forward, integers at pixel centres."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import cv2
import numpy as np

NO_DISTORTION = (0.0, 0.0, 0.0, 0.0, 0.0)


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
    """OpenCV's k1, k2, p1, p2, k3."""

    @classmethod
    def from_matrix(
        cls, matrix: np.ndarray, width: int, height: int, distortion: Sequence[float] = NO_DISTORTION
    ) -> Self:
        (fx, _, cx), (_, fy, cy), _ = np.reshape(matrix, (3, 3)).tolist()
        return cls(width, height, fx, fy, cx, cy, tuple(distortion))

    @classmethod
    def centred(cls, width: int, height: int, focal: float) -> Self:
        return cls(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2)

    @property
    def matrix(self) -> np.ndarray:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def window(self, left: int, top: int, width: int, height: int) -> "Camera":
        """The camera of a rectangle cut from the image."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def scaled(self, factor: float) -> Self:
        """The camera of the same image, resized by `factor`."""
        return replace(
            self,
            width=round(self.width * factor),
            height=round(self.height * factor),
            fx=self.fx * factor,
            fy=self.fy * factor,
            cx=(self.cx + 0.5) * factor - 0.5,
            cy=(self.cy + 0.5) * factor - 0.5,
        )

    def has_shape_of(self, width: int, height: int) -> bool:
        """Whether one factor gives that size, but for rounding."""
        return abs(width * self.height - height * self.width) <= max(self.width, self.height, width, height)

    def resized(self, width: int, height: int) -> Self:
        """The camera of the same image at another size. Distortion acts on directions, so it stays as it is."""
        across, down = width / self.width, height / self.height
        cx, cy = self.cx * across + (across - 1) / 2, self.cy * down + (down - 1) / 2
        return replace(self, width=width, height=height, fx=self.fx * across, fy=self.fy * down, cx=cx, cy=cy)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Points (..., 3) in the camera frame to pixels (..., 2)."""
        if any(self.distortion):
            flat = np.asarray(points, float).reshape(-1, 1, 3)
            pixels, _ = cv2.projectPoints(flat, np.zeros(3), np.zeros(3), self.matrix, np.array(self.distortion))
            return pixels.reshape(*points.shape[:-1], 2)
        pixels = np.empty((*points.shape[:-1], 2))  # Filled by column: numpy is slow along a short last axis.
        pixels[..., 0] = points[..., 0] / points[..., 2] * self.fx + self.cx
        pixels[..., 1] = points[..., 1] / points[..., 2] * self.fy + self.cy
        return pixels

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """Pixels (..., 2) to directions (..., 3) in the camera frame, with z = 1."""
        if any(self.distortion):
            flat = np.asarray(pixels, float).reshape(-1, 1, 2)
            undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 has merged the two.
            until = (
                cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS,
                50,
                1e-4,
            )  # Five steps leave a wide lens pixels off.
            plane = undistort(flat, self.matrix, np.array(self.distortion), R=None, P=None, criteria=until)
            plane = plane.reshape(pixels.shape)
        else:
            plane = (pixels - np.array([self.cx, self.cy])) / (self.fx, self.fy)
        return np.concatenate([plane, np.ones_like(plane[..., :1])], axis=-1)


@lru_cache(maxsize=8)
def pixel_centres(shape: tuple[int, ...], stride: int = 1) -> np.ndarray:
    """Pixel coordinates (*shape, 2), x first, of the centres of square cells `stride` pixels wide."""
    rows, columns = shape
    centres = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1) * stride + (stride - 1) / 2
    centres.flags.writeable = False
    return centres
