"""Symmetry, the table and the outline."""

import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.geometry.camera import Camera
from perception.geometry.outline import edge_support, silhouette
from perception.geometry.part import Part
from perception.geometry.poses import invert, orbit, random_rotation, rigid, rotation_from_vector, transform
from perception.geometry.raster import draw_depth
from perception.geometry.support import rest_on, unit_plane
from perception.geometry.symmetry import canonical_pose, pose_gap, resolve_symmetric_points
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(320, 240, 400.0, 400.0, 150.0, 125.0)


def somewhere(rng):
    return rigid(random_rotation(rng), np.array([0.03, -0.02, 0.5]))


@pytest.mark.parametrize("symmetry", ["z:3,x:2", "z:round"])
def test_all_twins_get_one_label_and_match_back(symmetry, mesh, rng):
    part = declare_symmetries(mesh.part, symmetry)
    points = part.random_points(50, rng)
    for _ in range(10):
        pose, turn = somewhere(rng), rng.choice(part.symmetries[1:])
        assert canonical_pose(part, pose @ turn, np.eye(3)) == pytest.approx(canonical_pose(part, pose, np.eye(3)))
        assert pose_gap(part, points, pose, pose @ turn) < 1e-9
        pixels = CAMERA.project(transform(pose, points))
        assert resolve_symmetric_points(part, transform(turn, points), pixels, pose, CAMERA) == pytest.approx(points)


def test_a_table_corrects_distance_and_tilt_but_not_a_lifted_part(mesh, rng):
    for _ in range(10):
        truth = invert(orbit(np.zeros(3), 0.8, rng.uniform(0, 6), rng.uniform(0.4, 1.4)))  # The part stands on z = 0.
        plane, centre = unit_plane(-3 * invert(truth)[2]), transform(truth, mesh.part.centre)
        rotation = rotation_from_vector(truth[:3, :2] @ rng.uniform(-0.07, 0.07, 2)) @ truth[:3, :3]
        near, lifted = (rigid(rotation, share * centre - rotation @ mesh.part.centre) for share in (1.06, 0.7))
        assert rest_on(plane, mesh.part, near) == pytest.approx(truth, abs=4e-3)
        assert rest_on(plane, mesh.part, lifted) is lifted


@pytest.mark.parametrize(("height", "share"), [(0.1, 0.038), (0.5, 0.5), (0.95, 0.783)])
def test_a_doubtful_table_counts_for_less_from_a_low_camera(height, share, cube):
    """The camera is 1 m from the part and `height` above it, and the table is known to 1 cm."""
    truth = invert(orbit(np.zeros(3), 1.0, 0.3, np.arcsin(height)))
    plane, seen = unit_plane(invert(truth)[2] + (0, 0, 0, 0.015)), rigid(truth[:3, :3], 1.01 * truth[:3, 3])
    distance = np.linalg.norm(rest_on(plane, cube.part, seen, 0.01)[:3, 3])
    assert (1.01 - distance) / 0.01 == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("plane", [(0, 0, 0, 1), (0, 0, 1, 0), (0, 1, 1), (0, np.nan, 1, 1)])
def test_impossible_planes_are_refused(plane):
    with pytest.raises(UserError, match="The plane is"):
        unit_plane(plane)


def test_the_outline_lies_on_the_true_edge(mesh, rng):
    fine, inside = CAMERA.scaled(6), []
    for _ in range(4):
        pose = somewhere(rng)
        pixels = fine.project(transform(pose, silhouette(mesh.part, pose, CAMERA)[0])).round().astype(int)
        inside += (draw_depth(mesh.part, pose, fine)[pixels[:, 1], pixels[:, 0]] > 0).tolist()
    assert np.mean(inside) == pytest.approx(0.5, abs=0.07)


def test_edges_support_the_true_pose_and_not_a_shifted_one(mesh, rng):
    pose = somewhere(rng)
    frame = (rng.integers(40, size=(240, 320, 3)) + 150 * (draw_depth(mesh.part, pose, CAMERA) > 0)[..., None]).astype(
        np.uint8
    )
    assert edge_support(frame, CAMERA, mesh.part, pose) > 0.85
    assert edge_support(frame, CAMERA, mesh.part, rigid(translation=np.array([0.012, 0.012, 0])) @ pose) < 0.45


def test_a_fine_mesh_is_coarsened_without_moving_its_outline():
    ball = trimesh.creation.icosphere(6, radius=0.05)
    part = Part(np.array(ball.vertices), np.array(ball.faces), 0.1)
    assert len(part.coarse.faces) < len(part.faces) / 3
    assert np.linalg.norm(part.coarse.vertices, axis=1) == pytest.approx(0.05, rel=1e-3)
    pose, camera = rigid(translation=np.array([0, 0, 0.5])), Camera.centred(128, 128, 500)
    fine, coarse = (draw_depth(one, pose, camera) > 0 for one in (part, part.coarse))
    assert (fine != coarse).sum() < 0.005 * fine.sum()
