"""Splits a mesh file's polygons, concave ones included, into triangles."""

import numpy as np


def triangulate(points: np.ndarray, corner_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits each polygon into a fan of triangles, or by ear clipping where a fan would reach outside it.

    Args:
        points: (C, 3) the position of every corner, one polygon after another.
        corner_counts: (P,) the number of corners of each polygon.

    Returns:
        The (T, 3) triangles as indices into `points`, and the (T,) index of each triangle's polygon.
    """
    polygon_count = len(corner_counts)
    first_corners = np.cumsum(corner_counts) - corner_counts
    polygon_ids = np.arange(polygon_count).repeat((corner_counts - 2).clip(0))
    index_in_fan = np.arange(len(polygon_ids)) - np.searchsorted(polygon_ids, polygon_ids)
    apexes = first_corners[polygon_ids]
    triangles = np.stack([apexes, apexes + index_in_fan + 1, apexes + index_in_fan + 2], axis=1)

    # A fan reaches outside its polygon if one of its triangles faces the other way than their sum does.
    normals = np.cross(points[triangles[:, 1]] - points[apexes], points[triangles[:, 2]] - points[apexes])
    polygon_normals = np.stack([np.bincount(polygon_ids, component, polygon_count) for component in normals.T], axis=1)
    is_flipped = (normals * polygon_normals[polygon_ids]).sum(axis=1) < 0
    for polygon in np.unique(polygon_ids[is_flipped]):
        first = first_corners[polygon]
        corners = list(range(first, first + corner_counts[polygon]))
        triangles[polygon_ids == polygon] = _clip_ears(points, corners, polygon_normals[polygon])
    return triangles, polygon_ids


def _clip_ears(points: np.ndarray, corners: list[int], normal: np.ndarray) -> list[list[int]]:
    """Triangulates one polygon, whose `corners` index `points`, by cutting off one corner at a time."""
    remaining = list(corners)
    triangles = []
    while len(remaining) > 2:
        ears = (index for index in range(len(remaining)) if _is_ear(points, remaining, index, normal))
        ear = next(ears, 0)  # A degenerate polygon may have none.
        triangles.append(_triangle_at(remaining, ear))
        del remaining[ear]
    return triangles


def _triangle_at(corners: list[int], index: int) -> list[int]:
    """A corner between its two neighbours."""
    return [corners[index - 1], corners[index], corners[(index + 1) % len(corners)]]


def _is_ear(points: np.ndarray, corners: list[int], index: int, normal: np.ndarray) -> bool:
    """Whether a corner is convex, and no other corner lies in the triangle that it makes with its neighbours."""
    triangle = points[_triangle_at(corners, index)]
    edges = np.roll(triangle, -1, axis=0) - triangle
    is_convex = np.cross(edges[0], edges[1]) @ normal > 0
    # (corners, 3), and positive where a corner is on the inner side of an edge. The triangle's own lie on two edges.
    sides = np.cross(edges, points[corners][:, None] - triangle) @ normal
    is_inside = (sides >= 0).all(axis=1) & ((sides > 0).sum(axis=1) > 1)
    return is_convex and not is_inside.any()
