"""The contour of a posed mesh."""

import numpy as np
import pytest
import trimesh

from perception.geometry.camera import Camera
from perception.geometry.outline import edge_support, silhouette
from perception.geometry.part import Part
from perception.geometry.poses import random_rotation, rigid, transform
from perception.geometry.raster import draw_depth

CAMERA = Camera(320, 240, 400.0, 400.0, 150.0, 125.0)


def random_pose(rng):
    return rigid(random_rotation(rng), np.array([0.03, -0.02, 0.5]))


def test_contour_points_are_unbiased(mesh, rng):
    """In a much finer rendering, half of them fall inside the silhouette."""
    fine_camera = CAMERA.scaled(6)
    inside = []
    for _ in range(4):
        pose = random_pose(rng)
        contour = silhouette(mesh.part, pose, CAMERA)
        columns, rows = fine_camera.project(transform(pose, contour.points)).round().astype(int).T
        fine_mask = draw_depth(mesh.part, pose, fine_camera) > 0
        inside.extend(fine_mask[rows, columns])
    assert np.mean(inside) == pytest.approx(0.5, abs=0.07)


def test_edges_support_the_true_pose_and_not_a_shifted_one(mesh, rng):
    pose = random_pose(rng)
    frame = rng.integers(40, size=(240, 320, 3)).astype(np.uint8)
    frame[draw_depth(mesh.part, pose, CAMERA) > 0] += 150
    shifted_pose = rigid(translation=np.array([0.012, 0.012, 0])) @ pose
    assert edge_support(frame, CAMERA, mesh.part, pose) > 0.85
    assert edge_support(frame, CAMERA, mesh.part, shifted_pose) < 0.45


def test_a_fine_mesh_is_coarsened_without_changing_its_silhouette():
    ball = trimesh.creation.icosphere(6, radius=0.05)
    part = Part(np.array(ball.vertices), np.array(ball.faces), 0.1)
    assert len(part.coarse.faces) < len(part.faces) / 3
    assert np.linalg.norm(part.coarse.vertices, axis=1) == pytest.approx(0.05, rel=1e-3)

    pose = rigid(translation=np.array([0, 0, 0.5]))
    camera = Camera.centred(128, 128, 500)
    fine_mask = draw_depth(part, pose, camera) > 0
    coarse_mask = draw_depth(part.coarse, pose, camera) > 0
    assert (fine_mask != coarse_mask).sum() < 0.005 * fine_mask.sum()
