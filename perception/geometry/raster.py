"""A z-buffer rasterizer in numpy, for overlays, scoring and labels where no renderer is wanted.

Faces and candidate pixels lie along the last axis of every array, because numpy is slow along a short last axis.
"""

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import transform

_NEAR_PLANE = 1e-6  # Metres. A face with a corner behind it is left out.
_CANDIDATES_PER_PASS = 1_000_000  # Pairs of a face and a pixel. It bounds the memory.
_EDGE_TOLERANCE = 1e-9  # Of a barycentric coordinate, so that rounding leaves no cracks between faces.


def draw_depth(part: Part, camera_from_part: np.ndarray, camera: Camera) -> np.ndarray:
    """Renders the part's depth (H, W) at the pixel centres, in metres along z. The background is 0."""
    points = transform(camera_from_part, part.vertices)
    vertex_depths = points[:, 2]
    in_front = vertex_depths > _NEAR_PLANE
    vertex_pixels = camera.project(np.where(in_front[:, None], points, 1.0)).T
    faces = np.ascontiguousarray(part.faces.T)
    corners = vertex_pixels.take(faces, axis=1)  # (2, 3, F)

    # A face's candidates are the pixels in its bounding box.
    image_size = np.array([[camera.width], [camera.height]])
    box_starts = np.clip(np.ceil(corners.min(axis=1)), 0, image_size).astype(int)
    box_ends = np.clip(np.floor(corners.max(axis=1)) + 1, 0, image_size).astype(int)
    box_widths, box_heights = box_ends - box_starts
    candidate_counts = box_widths * box_heights * in_front[faces].all(axis=0)

    inverse_depth = np.zeros(camera.height * camera.width)
    passes = 1 + candidate_counts.sum() // _CANDIDATES_PER_PASS
    for face_group in np.array_split(np.flatnonzero(candidate_counts), passes):
        counts = candidate_counts[face_group]
        face_ids = np.repeat(face_group, counts)
        index_in_box = np.arange(len(face_ids)) - np.repeat(np.cumsum(counts) - counts, counts)
        row_in_box, column_in_box = np.divmod(index_in_box, box_widths[face_ids])
        pixels = box_starts.take(face_ids, axis=1) + np.array([column_in_box, row_in_box])

        barycentric = _barycentric_coordinates(corners.take(face_ids, axis=2), pixels)
        inside = np.flatnonzero((barycentric.min(axis=0) >= -_EDGE_TOLERANCE) & np.isfinite(barycentric[0]))

        # Inverse depth, unlike depth, is linear across a projected triangle.
        corner_depths = vertex_depths[faces.take(face_ids[inside], axis=1)]
        interpolated = (barycentric.take(inside, axis=1) / corner_depths).sum(axis=0)
        flat_indices = pixels[1] * camera.width + pixels[0]
        np.maximum.at(inverse_depth, flat_indices[inside], interpolated)

    depth = np.divide(1, inverse_depth, out=np.zeros_like(inverse_depth), where=inverse_depth > 0)
    return depth.reshape(camera.height, camera.width)


def _barycentric_coordinates(corners: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Of each pixel (2, N) in its triangle (2, 3, N). They are (3, N), and not finite for a degenerate triangle."""
    x, y = corners - pixels[:, None]
    signed_areas = np.array([x[1] * y[2] - y[1] * x[2], x[2] * y[0] - y[2] * x[0], x[0] * y[1] - y[0] * x[1]])
    with np.errstate(divide="ignore", invalid="ignore"):
        return signed_areas / signed_areas.sum(axis=0)
