"""A z-buffer in numpy, for overlays, scoring and labels where no renderer is wanted."""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform

_CANDIDATES_PER_PASS = 1_000_000


def draw_depth(part: Part, camera_from_part: np.ndarray, camera: Camera) -> np.ndarray:
    """Depth (H, W) in metres along z at the pixel centres; 0 where the part is not."""
    points = transform(camera_from_part, part.vertices)
    in_front = points[:, 2] > 1e-6
    pixels = camera.project(np.where(in_front[:, None], points, 1.0)).T
    faces = np.ascontiguousarray(part.faces.T)  # Faces come last throughout: numpy is slow along a short last axis.
    corners, size = pixels.take(faces, axis=1), np.array([[camera.width], [camera.height]])
    low = np.clip(np.ceil(corners.min(axis=1)), 0, size).astype(int)
    across, down = np.clip(np.floor(corners.max(axis=1)) + 1, 0, size).astype(int) - low
    counts = across * down * in_front[faces].all(axis=0)
    nearness = np.zeros(camera.height * camera.width)
    for group in np.array_split(np.flatnonzero(counts), 1 + counts.sum() // _CANDIDATES_PER_PASS):
        face = np.repeat(group, counts[group])
        place = np.arange(len(face)) - np.repeat(np.cumsum(counts[group]) - counts[group], counts[group])
        pixel = low.take(face, axis=1) + np.divmod(place, across[face])[::-1]
        x, y = corners.take(face, axis=2) - pixel[:, None]
        areas = np.array([x[one] * y[other] - y[one] * x[other] for one, other in ((1, 2), (2, 0), (0, 1))])
        with np.errstate(divide="ignore", invalid="ignore"):
            weights = areas / areas.sum(axis=0)
        inside = np.flatnonzero((weights.min(axis=0) >= -1e-9) & np.isfinite(weights[0]))
        # Inverse depth is what is linear across a projected triangle.
        inverse = (weights.take(inside, axis=1) / points[:, 2][faces.take(face[inside], axis=1)]).sum(axis=0)
        np.maximum.at(nearness, (pixel[1] * camera.width + pixel[0])[inside], inverse)
    depth = np.divide(1, nearness, out=np.zeros_like(nearness), where=nearness > 0)
    return depth.reshape(camera.height, camera.width)
