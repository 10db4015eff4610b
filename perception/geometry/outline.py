"""The contour of the posed mesh's silhouette, and image samples along its normals."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import crop_view, cut_view

_MAX_CONTOUR_POINTS = 300
_MASK_BLUR_SIGMA = 1.5  # Pixels. The normals are the gradient of the blurred mask.
_MIN_MASK_GRADIENT = 1  # Of the Sobel filter. Pinholes and slivers fall below it, and have no clear outside.

_CACHED_CONTOURS = 16
_SAME_VIEWPOINT = 0.05  # How far the camera may move before a contour is rendered again, over its distance.

_SUPPORT_CROP_SIZE = 128  # Pixels.
_SUPPORT_CROP_SPAN = 0.8  # The part's diameter over the crop's side.
_SUPPORT_SEARCH_RADIUS = 8.0  # Pixels, on each side of the contour.
_SUPPORT_TOLERANCE = 2  # Pixels.


class Contour(NamedTuple):
    """Points on the boundary of a part's silhouette."""

    points: np.ndarray
    """(N, 3) metres, in the mesh's frame."""
    normals: np.ndarray
    """(N, 2) outward unit normals, in the image."""


def silhouette(part: Part, camera_from_part: np.ndarray, camera: Camera) -> Contour:
    """Renders the part at a pose, and samples its contour. The contour is empty if the part is out of the image."""
    depth = draw_depth(part.coarse, camera_from_part, camera)
    mask = (depth > 0).astype(np.float32)
    boundary = mask > cv2.erode(mask, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))

    blurred = cv2.GaussianBlur(mask, (0, 0), _MASK_BLUR_SIGMA)
    gradient_x = cv2.Sobel(blurred, cv2.CV_32F, 1, 0)[boundary]
    gradient_y = cv2.Sobel(blurred, cv2.CV_32F, 0, 1)[boundary]
    gradients = np.stack([gradient_x, gradient_y], axis=1)
    magnitudes = np.linalg.norm(gradients, axis=1)
    kept = np.flatnonzero(magnitudes > _MIN_MASK_GRADIENT)
    kept = kept[:: 1 + len(kept) // _MAX_CONTOUR_POINTS]
    normals = -gradients[kept] / magnitudes[kept, None]

    # On average, the last pixel inside the mask falls this far short of the true edge.
    shortfall = normals * np.abs(normals).max(axis=1, keepdims=True) / 2
    pixels = np.argwhere(boundary)[kept, ::-1] + shortfall
    camera_points = camera.rays(pixels) * depth[boundary][kept, None]
    return Contour(transform(invert(camera_from_part), camera_points), normals)


class _CachedContour(NamedTuple):
    """All in the mesh's axes, so that it serves any rotation of the camera about its optical axis."""

    viewpoint: np.ndarray
    """(3,) the camera's position, from the part's centre."""
    points: np.ndarray
    """(N, 3)"""
    normals: np.ndarray
    """(N, 3)"""


class ContourCache:
    """A substitute for `silhouette` that renders the part again only when it is seen from a new viewpoint."""

    def __init__(self) -> None:
        self._recent: deque[_CachedContour] = deque(maxlen=_CACHED_CONTOURS)

    def __call__(self, part: Part, camera_from_part: np.ndarray, camera: Camera) -> Contour:
        viewpoint = invert(camera_from_part)[:3, 3] - part.centre
        image_axes = camera_from_part[:2, :3]
        for cached in self._recent:
            if np.linalg.norm(cached.viewpoint - viewpoint) < _SAME_VIEWPOINT * np.linalg.norm(viewpoint):
                return Contour(cached.points, cached.normals @ image_axes.T)
        contour = silhouette(part, camera_from_part, camera)
        self._recent.appendleft(_CachedContour(viewpoint, contour.points, contour.normals @ image_axes))
        return contour


def sample_along_normals(image: np.ndarray, pixels: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Samples a float32 image bilinearly on a search line through each of the pixels (N, 2).

    The samples (N, K, ...) lie at `offsets` (K,), in pixels, along each of the normals (N, 2).
    """
    positions = pixels[:, None] + offsets[:, None] * normals[:, None]
    return cv2.remap(image, positions.astype(np.float32), None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def edge_support(frame: np.ndarray, camera: Camera, part: Part, camera_from_part: np.ndarray) -> float:
    """Returns the fraction of a pose's contour points that lie on the strongest image edge along their normals.

    A wrong pose scores about a quarter.
    """
    centre = transform(camera_from_part, part.centre)
    view = crop_view(centre, part.diameter, _SUPPORT_CROP_SIZE, _SUPPORT_CROP_SPAN)
    view_from_part = view.view_from_camera @ camera_from_part
    points, normals = silhouette(part, view_from_part, view.intrinsics)
    if not len(points):
        return 0.0
    crop = cut_view(frame, camera, view).astype(np.float32)
    pixels = view.intrinsics.project(transform(view_from_part, points))
    offsets = np.arange(-_SUPPORT_SEARCH_RADIUS, _SUPPORT_SEARCH_RADIUS + 1)
    profiles = sample_along_normals(crop, pixels, normals, offsets)
    edge_strengths = np.abs(np.diff(profiles, axis=1)).sum(axis=2)
    edge_offsets = offsets[edge_strengths.argmax(axis=1)] + 0.5  # An edge lies between two samples.
    return float(np.mean(np.abs(edge_offsets) < _SUPPORT_TOLERANCE))
