"""Rotations, and poses from PnP."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from perception.geometry.camera import Camera
from perception.geometry.pnp import solve_pose
from perception.geometry.poses import (
    invert,
    orbit,
    quaternion_xyzw,
    random_rotation,
    rigid,
    rotation_between,
    transform,
)

CAMERA = Camera(640, 480, 500.0, 510.0, 330.0, 230.0)


def normalized(vector):
    return vector / np.linalg.norm(vector)


def test_rotation_between_holds_for_random_equal_and_opposite_directions(rng):
    for start in rng.normal(size=(20, 3)):
        for end in (rng.normal(size=3), start, -start):
            assert rotation_between(start, end) @ normalized(start) == pytest.approx(normalized(end))


def test_a_quaternion_gives_its_rotation_back_even_at_half_a_turn(rng):
    half_turns = [Rotation.from_rotvec(np.pi * normalized(axis)).as_matrix() for axis in (*np.eye(3), np.ones(3))]
    for rotation in (np.eye(3), *half_turns, *(random_rotation(rng) for _ in range(20))):
        quaternion = quaternion_xyzw(rotation)
        assert np.linalg.norm(quaternion) == pytest.approx(1)
        assert quaternion[3] >= 0
        assert Rotation.from_quat(quaternion).as_matrix() == pytest.approx(rotation, abs=1e-12)


def test_an_orbiting_camera_faces_its_target_with_up_at_the_top():
    target = np.array([1.0, 2, 0.5])
    camera_from_world = invert(orbit(target, distance=2.0, azimuth=0.7, elevation=0.4))
    assert transform(camera_from_world, target) == pytest.approx([0, 0, 2])
    above_target = transform(camera_from_world, target + np.array([0, 0, 0.1]))
    assert above_target[:2] == pytest.approx([0, -0.1 * np.cos(0.4)])


@pytest.mark.parametrize("origin_offset", [0.0, 50.0])
def test_pnp_survives_a_third_of_outliers_and_a_far_mesh_origin(origin_offset, rng):
    for _ in range(5):
        points = rng.uniform(-0.1, 0.1, (150, 3))
        truth = rigid(random_rotation(rng), np.array([0.1, 0, 0.8]))
        true_points = transform(truth, points)
        pixels = CAMERA.project(true_points) + rng.normal(0, 0.5, (150, 2))
        pixels[::3] += rng.normal(0, 40, (50, 2))
        weights = rng.uniform(0.5, 1, 150)
        model_points = points + origin_offset
        pose = solve_pose(model_points, pixels, weights, CAMERA, inlier_threshold=3.0)
        assert np.abs(transform(pose, model_points) - true_points).max() < 0.005


@pytest.mark.parametrize("count", [3, 30])
def test_pnp_gives_up_on_too_few_or_identical_correspondences(count):
    assert solve_pose(np.zeros((count, 3)), np.zeros((count, 2)), np.ones(count), CAMERA, inlier_threshold=3.0) is None
