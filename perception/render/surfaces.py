"""Shading data for a mesh, for each corner of each face."""

import numpy as np
import trimesh

_CREASE = np.radians(35)  # Sharper edges than this are not smoothed over.


def corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(F, 3, 3): smooth over scanned curves, flat across the edges of CAD faces."""
    surface = trimesh.Trimesh(vertices, faces, process=False)
    surface.merge_vertices(digits_vertex=7)
    smooth, flat = surface.vertex_normals[surface.faces], surface.face_normals[:, None]
    normals = np.where((smooth * flat).sum(axis=-1, keepdims=True) > np.cos(_CREASE), smooth, flat)
    return np.where(normals.any(axis=-1, keepdims=True), normals, (0.0, 0.0, 1.0))


def projected_uv(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(F, 3, 2) in 0 to 1: each face as seen from the nearest side of the bounding cube."""
    corners = (vertices[faces] - vertices.min(axis=0)) / np.ptp(vertices, axis=0).max()
    facing = np.abs(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])).argmax(axis=1)
    return np.take_along_axis(corners, (facing[:, None, None] + (1, 2)) % 3, axis=2)
