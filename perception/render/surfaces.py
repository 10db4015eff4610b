"""Normals and texture coordinates for each corner of each face, from `vertices` (V, 3) and `faces` (F, 3)."""

import numpy as np
import trimesh

_CREASE_ANGLE = np.radians(35)  # Edges sharper than this are not smoothed over.


def corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(F, 3, 3) unit normals, which are smooth over a scan's curves and flat up to the edges of CAD faces."""
    surface = trimesh.Trimesh(vertices, faces, process=False)
    surface.merge_vertices(digits_vertex=7)
    smooth_normals = surface.vertex_normals[surface.faces]
    flat_normals = surface.face_normals[:, None]
    cosines = (smooth_normals * flat_normals).sum(axis=-1, keepdims=True)
    normals = np.where(cosines > np.cos(_CREASE_ANGLE), smooth_normals, flat_normals)
    has_normal = normals.any(axis=-1, keepdims=True)  # A face with no area has none.
    return np.where(has_normal, normals, (0.0, 0.0, 1.0))


def projected_uv(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(F, 3, 2) from 0 to 1, by box mapping: each face is projected on the side of the bounding cube that it faces."""
    cube_side = np.ptp(vertices, axis=0).max()
    corners = (vertices[faces] - vertices.min(axis=0)) / cube_side
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    dominant_axis = np.abs(normals).argmax(axis=1)
    other_axes = (dominant_axis[:, None, None] + (1, 2)) % 3
    return np.take_along_axis(corners, other_axes, axis=2)
