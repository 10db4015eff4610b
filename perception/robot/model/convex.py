"""Convex shapes with few corners, which are what MuJoCo collides quickly."""

from functools import cache

import numpy as np

from perception.console import say
from perception.geometry.part import Part

_THINNEST = 0.001  # Metres.
_NEARLY_CONVEX = 0.8  # Share of its hull that a part fills.
_MAX_PIECES = 6


@cache
def _directions() -> np.ndarray:
    import trimesh

    # Askew, so that each of them picks a box's corner and not any point of a face.
    return trimesh.creation.icosphere(1).vertices @ trimesh.transformations.euler_matrix(0.02, 0.03, 0.05)[:3, :3]


def corners(points: np.ndarray) -> np.ndarray:
    """(C, 3) a few dozen of the outermost of `points` (N, 3). A sheet is given some thickness."""
    chosen = np.unique(points[(points @ _directions().T).argmax(axis=0)], axis=0)
    for axis in np.linalg.svd(chosen - chosen.mean(axis=0))[2]:
        if np.ptp(chosen @ axis) < _THINNEST:
            chosen = np.vstack([chosen + side * axis * _THINNEST / 2 for side in (-1, 1)])
    return chosen


def volume(points: np.ndarray) -> float:
    from scipy.spatial import ConvexHull

    return float(ConvexHull(points).volume)


def convex_pieces(part: Part) -> list[np.ndarray]:
    """The corners (C, 3) of each, from the part's centre. A concave part is cut up by CoACD."""
    spokes, faces = part.coarse.vertices - part.centre, part.coarse.faces
    hull = corners(part.vertices - part.centre)
    if abs(np.linalg.det(spokes[faces]).sum()) / 6 > _NEARLY_CONVEX * volume(hull):
        return [hull]
    import coacd

    say("Cutting the part into convex pieces.")
    coacd.set_log_level("error")
    effort = {"mcts_iterations": 40, "mcts_nodes": 10, "preprocess_resolution": 40, "resolution": 1000}
    pieces = coacd.run_coacd(coacd.Mesh(spokes, faces), threshold=0.1, max_convex_hull=_MAX_PIECES, seed=0, **effort)
    # Its repair of a mesh fattens it, so each corner goes back inside the hull.
    from scipy.spatial import ConvexHull

    planes = ConvexHull(hull).equations
    cut = [corners(np.asarray(vertices)) for vertices, _ in pieces]
    for _ in range(4):
        for piece in cut:
            outside = piece @ planes[:, :3].T + planes[:, 3]
            piece -= planes[outside.argmax(axis=1), :3] * outside.max(axis=1, keepdims=True).clip(0)
    return [corners(piece) for piece in cut]
