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
    pixels = camera.project(np.where(in_front[:, None], points, 1.0))
    faces = part.faces[in_front[part.faces].all(axis=1)]
    corners = pixels[faces]
    size = np.array([camera.width, camera.height])
    low = np.clip(np.ceil(corners.min(axis=1)), 0, size).astype(int)
    extent = np.clip(np.floor(corners.max(axis=1)) + 1, 0, size).astype(int) - low
    counts = extent.prod(axis=1)
    covering = np.flatnonzero(counts)
    nearness = np.zeros(camera.height * camera.width)
    for group in np.array_split(covering, 1 + counts.sum() // _CANDIDATES_PER_PASS):
        face = np.repeat(group, counts[group])
        place = np.arange(len(face)) - np.repeat(np.cumsum(counts[group]) - counts[group], counts[group])
        pixel = low[face] + np.stack([place % extent[face, 0], place // extent[face, 0]], axis=1)
        spokes = corners[face] - pixel[:, None]
        first, second = spokes[:, [1, 2, 0]], spokes[:, [2, 0, 1]]
        areas = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
        with np.errstate(divide="ignore", invalid="ignore"):
            weights = areas / areas.sum(axis=1, keepdims=True)
        inside = (weights >= -1e-9).all(axis=1) & np.isfinite(weights).all(axis=1)
        # Inverse depth is what is linear across a projected triangle.
        inverse = (weights[inside] / points[faces[face[inside]], 2]).sum(axis=1)
        np.maximum.at(nearness, pixel[inside, 1] * camera.width + pixel[inside, 0], inverse)
    depth = np.divide(1, nearness, out=np.zeros_like(nearness), where=nearness > 0)
    return depth.reshape(camera.height, camera.width)
