"""The posed mesh's silhouette, and what an image shows across it."""

from collections import deque

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import crop_view, cut_view

_MAX_POINTS = 300
_REMEMBERED, _SAME_PLACE = 16, 0.05  # Outlines; and a share of the distance.


def silhouette(part: Part, camera_from_part: np.ndarray, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Points (N, 3) on the outline, in the mesh's frame, and its outward normals (N, 2) in the image."""
    depth = draw_depth(part.coarse, camera_from_part, camera)
    inside = (depth > 0).astype(np.float32)
    rim = inside > cv2.erode(inside, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    smooth = cv2.GaussianBlur(inside, (0, 0), 1.5)
    slopes = np.stack([cv2.Sobel(smooth, cv2.CV_32F, *order)[rim] for order in ((1, 0), (0, 1))], axis=1)
    steepness = np.linalg.norm(slopes, axis=1)
    kept = np.flatnonzero(steepness > 1)  # Pinholes and slivers have no clear side.
    kept = kept[:: 1 + len(kept) // _MAX_POINTS]
    normals = -slopes[kept] / steepness[kept, None]
    # On average, the last pixel inside falls this far short of the true edge.
    pixels = np.argwhere(rim)[kept, ::-1] + normals * np.abs(normals).max(axis=1, keepdims=True) / 2
    return transform(invert(camera_from_part), camera.rays(pixels) * depth[rim][kept, None]), normals


class RecentOutlines:
    """Gives what `silhouette` would, but draws the part again only when it is seen from a new place."""

    def __init__(self) -> None:
        self._drawn: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_REMEMBERED)

    def __call__(self, part: Part, camera_from_part: np.ndarray, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
        eye, across_image = invert(camera_from_part)[:3, 3] - part.centre, camera_from_part[:2, :3]
        for place, points, normals in self._drawn:
            if np.linalg.norm(place - eye) < _SAME_PLACE * np.linalg.norm(eye):
                return points, normals @ across_image.T
        points, normals = silhouette(part, camera_from_part, camera)
        self._drawn.appendleft((eye, points, normals @ across_image))
        return points, normals


def across(image: np.ndarray, pixels: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """(N, K, ...) of a float32 image, at `offsets` (K,) along each normal."""
    places = pixels[:, None] + offsets[:, None] * normals[:, None]
    return cv2.remap(image, places.astype(np.float32), None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def edge_support(frame: np.ndarray, camera: Camera, part: Part, camera_from_part: np.ndarray) -> float:
    """The share of the outline that lies on the strongest edge near it. By chance that is about a quarter."""
    view = crop_view(transform(camera_from_part, part.centre), part.diameter, 128, 0.8)
    view_from_part = invert(rigid(view.camera_from_view)) @ camera_from_part
    points, normals = silhouette(part, view_from_part, view.lens)
    if not len(points):
        return 0.0
    image, pixels = (
        cut_view(frame, camera, view).astype(np.float32),
        view.lens.project(transform(view_from_part, points)),
    )
    changes = np.abs(np.diff(across(image, pixels, normals, np.arange(-8.0, 9)), axis=1)).sum(axis=2)
    return float(np.mean(np.abs(changes.argmax(axis=1) - 7.5) < 2))
