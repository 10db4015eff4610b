"""Simplifies a mesh for small images, by vertex clustering with quadric error metrics (Lindstrom, 2000)."""

from dataclasses import replace

import numpy as np

from perception.geometry.part import Mesh

_MAX_FACES_LEFT_ALONE = 600
_VOXELS_PER_TOLERANCE = 0.25  # A cluster's vertex stays on the flat faces and sharp edges that cross its voxel.
_PULL_TO_MEAN = 1e-3  # Relative to the quadric. It decides where a vertex lies along a face or an edge.


def simplified(mesh: Mesh, tolerance: float) -> Mesh:
    """A mesh with fewer faces, whose surface is mostly within `tolerance` metres. One with a texture is left alone."""
    part = mesh.part
    if len(part.faces) <= _MAX_FACES_LEFT_ALONE or mesh.texture is not None or tolerance <= 0:
        return mesh
    voxel_size = tolerance / _VOXELS_PER_TOLERANCE
    vertices = part.vertices - part.centre
    _, first_members, clusters = np.unique(
        np.floor(vertices / voxel_size), axis=0, return_index=True, return_inverse=True
    )
    positions = _cluster_positions(vertices, part.faces, clusters, voxel_size)

    faces = clusters[part.faces]
    faces = faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]
    _, unique_faces = np.unique(np.sort(faces, axis=1), axis=0, return_index=True)
    if len(unique_faces) == 0:
        return mesh

    # The bounding box's corners stay as unused vertices, so that the part's centre does not move.
    bounds = np.array([vertices.min(axis=0), vertices.max(axis=0)])
    positions = np.vstack([positions.clip(*bounds), bounds]) + part.centre
    colours = None if mesh.colours is None else mesh.colours[np.append(first_members, [0, 0])]
    return replace(mesh, part=replace(part, vertices=positions, faces=faces[unique_faces]), colours=colours, uv=None)


def _cluster_positions(vertices: np.ndarray, faces: np.ndarray, clusters: np.ndarray, voxel_size: float) -> np.ndarray:
    """For each cluster, the point (3,) that is nearest to the planes of its faces, weighted by their areas."""
    count = clusters.max() + 1
    means = np.zeros((count, 3))
    np.add.at(means, clusters, vertices)
    means /= np.bincount(clusters)[:, None]

    corners = vertices[faces]
    area_vectors = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    areas = np.linalg.norm(area_vectors, axis=1).clip(min=1e-20)
    quadrics = area_vectors[:, :, None] * area_vectors[:, None] / areas[:, None, None]
    matrices = np.zeros((count, 3, 3))
    targets = np.zeros((count, 3, 1))
    for corner in range(3):
        owners = clusters[faces[:, corner]]
        np.add.at(matrices, owners, quadrics)
        np.add.at(targets, owners, quadrics @ (corners[:, corner] - means[owners])[..., None])

    pull = _PULL_TO_MEAN * np.trace(matrices, axis1=1, axis2=2) + 1e-20
    offsets = np.linalg.solve(matrices + pull[:, None, None] * np.eye(3), targets)[..., 0]
    return means + offsets.clip(-voxel_size / 2, voxel_size / 2)
