"""Normals and texture coordinates for each corner of each face, from `vertices` (V, 3) and `faces` (F, 3)."""

import numpy as np
import trimesh

_CREASE_ANGLE = np.radians(35)  # Edges sharper than this are not smoothed over.


def corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(F, 3, 3) unit normals, which are smooth over a scan's curves and flat up to the edges of CAD faces."""
    surface = trimesh.Trimesh(vertices, faces, process=False)
    surface.merge_vertices(digits_vertex=7)

    # Corners at one vertex share a normal if their faces are joined by edges that are no creases.
    is_smooth = surface.face_adjacency_angles < _CREASE_ANGLE
    face_pairs = surface.face_adjacency[is_smooth]  # (E, 2)
    edge_ends = surface.face_adjacency_edges[is_smooth]  # (E, 2)
    is_corner = surface.faces[face_pairs][:, None] == edge_ends[:, :, None, None]  # (E, end, face, corner)
    corner_pairs = (3 * face_pairs[:, None] + is_corner.argmax(axis=3)).reshape(-1, 2)
    groups = trimesh.graph.connected_component_labels(corner_pairs, node_count=faces.size)

    # Weighting by area keeps a large flat face flat beside a narrow fillet or chamfer.
    weights = surface.face_angles * surface.area_faces[:, None]
    weighted_normals = (weights[..., None] * surface.face_normals[:, None]).reshape(-1, 3)
    sums = np.stack([np.bincount(groups, component) for component in weighted_normals.T], axis=1)
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    normals = np.divide(sums, lengths, out=np.zeros_like(sums), where=lengths > 0)[groups].reshape(-1, 3, 3)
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
