"""Poses and correspondences of symmetric parts."""

import numpy as np
import pytest

from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid, rotation_about_z, transform
from perception.geometry.symmetry import (
    canonical_pose,
    lateral_pose_distance,
    nearest_symmetric_pose,
    resolve_symmetric_points,
)
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(320, 240, 400.0, 400.0, 150.0, 125.0)


@pytest.mark.parametrize("symmetries", ["z:3,x:2", "z:round"])
def test_symmetric_poses_get_one_label_and_resolve_to_the_same_points(symmetries, mesh, rng):
    part = declare_symmetries(mesh.part, symmetries)
    points = part.random_points(50, rng)
    for _ in range(10):
        pose = rigid(random_rotation(rng), np.array([0.03, -0.02, 0.5]))
        symmetry = rng.choice(part.symmetries[1:])
        assert canonical_pose(part, pose @ symmetry, np.eye(3)) == pytest.approx(canonical_pose(part, pose, np.eye(3)))
        assert lateral_pose_distance(part, points, pose, pose @ symmetry) < 1e-9

        pixels = CAMERA.project(transform(pose, points))
        symmetric_points = transform(symmetry, points)
        assert resolve_symmetric_points(part, symmetric_points, pixels, pose, CAMERA) == pytest.approx(points)


@pytest.mark.parametrize(("reference_deg", "nearest_deg"), [(50, 10), (60, 100), (-100, -80)])
def test_the_nearest_symmetric_pose_of_a_square_part(reference_deg, nearest_deg, cube):
    part = declare_symmetries(cube.part, "z:4")
    pose = rigid(rotation_about_z(np.radians(10)), np.array([0.1, 0, 0.5]))
    nearest = nearest_symmetric_pose(part, pose, rotation_about_z(np.radians(reference_deg)))
    assert nearest[:3, :3] == pytest.approx(rotation_about_z(np.radians(nearest_deg)))
    assert transform(nearest, part.centre) == pytest.approx(transform(pose, part.centre))
