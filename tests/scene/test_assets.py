from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.geometry.part import Mesh, Part
from perception.scene.assets import make_assets, make_body, with_unique_ids


def test_stable_poses_stand_on_a_face(mesh):
    body = make_body(mesh)
    for rotation in body.resting_rotations:
        heights = body.hull_vertices @ rotation[2]
        touches_ground = heights < heights.min() + 1e-5
        assert touches_ground.sum() >= 3


def test_a_sheet_lies_flat_on_either_side():
    corners = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1.0]]) * 0.1
    sheet_facing_y = Mesh(Part(corners, np.array([[0, 1, 2], [0, 2, 3]]), 0.14))

    up_directions = make_body(sheet_facing_y).resting_rotations[:, 2]

    assert sorted(up_directions[:, 1]) == pytest.approx([-1, 1])


def test_parts_with_the_same_object_id_are_renumbered(mesh):
    meshes = [replace(mesh, part=replace(mesh.part, object_id=object_id)) for object_id in (1, 1, 2, 8)]
    assert [renumbered.part.object_id for renumbered in with_unique_ids(meshes)] == [1, 9, 2, 8]


def test_assets_describe_each_part_without_computing_its_stable_poses_again(mesh, cube, textures, monkeypatch):
    assets = make_assets(mesh, textures, [cube])
    monkeypatch.delattr(trimesh.poses, "compute_stable_poses")
    assert assets.describe().splitlines() == [
        "Part 1: 105 x 80 x 82 mm, 420 triangles, coloured.",
        "Part 1: 30 x 30 x 30 mm, 12 triangles, no colours.",
    ]


@pytest.mark.parametrize("thickness", [0.002, 0.012])
def test_a_disc_rests_on_its_faces_and_a_rod_on_its_side(thickness):
    def axis_heights(height):
        solid = trimesh.creation.cylinder(radius=0.02, height=height, sections=48)
        part = Part(np.array(solid.vertices), np.array(solid.faces), float(np.hypot(0.04, height)))
        body = make_body(Mesh(part))
        return np.abs(body.resting_rotations[:, 2, 2]), body.resting_probs

    disc_axes, _ = axis_heights(thickness)
    rod_axes, rod_probs = axis_heights(0.2)
    assert disc_axes == pytest.approx(1, abs=1e-6)
    assert rod_probs[rod_axes < 0.1].sum() > 0.8
