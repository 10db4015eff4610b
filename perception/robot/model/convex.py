"""Collision shapes. They are convex and have few vertices, because MuJoCo collides those quickly."""

from functools import cache

import numpy as np

from perception.console import say
from perception.geometry.part import Part

_MIN_THICKNESS = 0.001  # Metres.
_NEARLY_CONVEX = 0.8  # A part that fills more than this fraction of its convex hull is not decomposed.
_MAX_PIECES = 6
_PROJECTION_PASSES = 4  # A vertex can be outside several of the hull's faces, and each pass corrects one.


@cache
def _support_directions() -> np.ndarray:
    """Unit vectors (42, 3), spread evenly over the sphere."""
    import trimesh

    # They are slightly off the axes, so that each picks out a corner of a box and not an arbitrary point on a face.
    rotation = trimesh.transformations.euler_matrix(0.02, 0.03, 0.05)[:3, :3]
    return trimesh.creation.icosphere(1).vertices @ rotation


def outermost(points: np.ndarray) -> np.ndarray:
    """A few dozen (C, 3) of `points` (N, 3), whose convex hull approximates that of them all."""
    return np.unique(points[(points @ _support_directions().T).argmax(axis=0)], axis=0)


def corners(points: np.ndarray) -> np.ndarray:
    """The `outermost` points (C, 3), in metres. Those that lie in a plane or on a line are given some thickness."""
    vertices = outermost(points)
    principal_axes = np.linalg.svd(vertices - vertices.mean(axis=0)).Vh
    for axis in principal_axes:
        if np.ptp(vertices @ axis) < _MIN_THICKNESS:
            offset = axis * _MIN_THICKNESS / 2
            vertices = np.vstack([vertices - offset, vertices + offset])
    return vertices


def hull_volume(points: np.ndarray) -> float:
    """The volume of the convex hull of `points` (N, 3)."""
    from scipy.spatial import ConvexHull

    return float(ConvexHull(points).volume)


def convex_pieces(part: Part) -> list[np.ndarray]:
    """The vertices (C, 3) of each convex piece of a part, relative to its centre. CoACD decomposes a concave part."""
    vertices = part.coarse.vertices - part.centre
    faces = part.coarse.faces
    hull = corners(part.vertices - part.centre)
    mesh_volume = abs(np.linalg.det(vertices[faces]).sum()) / 6
    if mesh_volume > _NEARLY_CONVEX * hull_volume(hull):
        return [hull]

    say("Cutting the part into convex pieces.")
    pieces = _decompose(vertices, faces)
    # CoACD's repair of a mesh inflates it.
    return [corners(_project_into_hull(piece, hull)) for piece in pieces]


def _decompose(vertices: np.ndarray, faces: np.ndarray) -> list[np.ndarray]:
    import coacd

    coacd.set_log_level("error")
    pieces = coacd.run_coacd(
        coacd.Mesh(vertices, faces),
        threshold=0.1,
        max_convex_hull=_MAX_PIECES,
        seed=0,
        mcts_iterations=40,
        mcts_nodes=10,
        preprocess_resolution=40,
        resolution=1000,
    )
    return [corners(np.asarray(piece_vertices)) for piece_vertices, _ in pieces]


def _project_into_hull(points: np.ndarray, hull: np.ndarray) -> np.ndarray:
    """Moves those `points` (N, 3) that lie outside the convex hull of `hull` (C, 3) onto its faces."""
    from scipy.spatial import ConvexHull

    planes = ConvexHull(hull).equations
    normals = planes[:, :3]
    offsets = planes[:, 3]
    for _ in range(_PROJECTION_PASSES):
        signed_distances = points @ normals.T + offsets
        worst_faces = signed_distances.argmax(axis=1)
        excess = signed_distances.max(axis=1, keepdims=True).clip(min=0)
        points = points - normals[worst_faces] * excess
    return points
