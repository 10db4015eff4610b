from collections import Counter

import numpy as np
import pytest

from perception.formats.images import write_image
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, transform
from perception.scene.assets import make_assets
from perception.scene.config import MaterialRanges, PartRanges, SceneConfig, ViewRanges
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures

TEXTURES = np.zeros((3, 4, 4, 3), np.uint8)


def test_scenes_keep_to_their_ranges(mesh, rng):
    view = ViewRanges(crop_prob=1, crop_span=(0.5, 0.6), distance=(3, 4), elevation_deg=(20, 30))
    sampler = Sampler(SceneConfig(view, PartRanges(absent_prob=0)), make_assets(mesh, TEXTURES))
    sinking = 0.03 * mesh.part.diameter  # It stands on a sample of its outermost vertices.
    for _ in range(60):
        scene = sampler.training_view(rng)
        centre = transform(scene.placed[0].world_from_mesh, mesh.part.centre)
        sight = scene.world_from_camera[:3, 3] - centre
        distance = np.linalg.norm(sight)
        assert 3 <= distance / mesh.part.diameter <= 4
        assert 20 <= np.degrees(np.arcsin(sight[2] / distance)) <= 30
        assert 0.5 <= scene.camera.fx * mesh.part.diameter / distance / 96 <= 0.6
        assert np.abs(scene.camera.project(transform(invert(scene.world_from_camera), centre)) - 47.5).max() <= 9.6
        assert transform(scene.placed[0].world_from_mesh, mesh.part.vertices)[:, 2].min() == pytest.approx(
            0, abs=sinking
        )
        assert max(Counter(shape.kind for shape in scene.shapes).values()) <= sampler.capacity.solids


def test_resting_poses_stand_on_a_face(mesh):
    (body,) = make_assets(mesh, TEXTURES).bodies
    for rotation in body.resting_rotations:
        heights = body.outline @ rotation[2]
        assert (heights < heights.min() + 1e-5).sum() >= 3


def test_a_flat_sheet_rests_flat():
    corners = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1.0]]) * 0.1
    assets = make_assets(Mesh(Part(corners, np.array([[0, 1, 2], [0, 2, 3]]), 0.14)), TEXTURES)
    assert np.abs(assets.bodies[0].resting_rotations[:, 2, 1]) == pytest.approx(1)


def test_a_mesh_with_no_colours_is_repainted_every_time(mesh, rng):
    sampler = Sampler(SceneConfig(), make_assets(Mesh(mesh.part), TEXTURES))
    parts = [placed for _ in range(20) for placed in sampler.training_view(rng).placed]
    assert not any(placed.keeps_own_colours for placed in parts)
    assert np.std([placed.material.colour for placed in parts], axis=0).min() > 0.1


def test_textures_come_from_a_folder_when_one_is_given(tmp_path, rng):
    write_image(tmp_path / "a.png", np.full((9, 20, 3), (1, 2, 3), np.uint8))
    textures = make_textures(MaterialRanges(texture_folder=tmp_path), rng)
    assert np.unique(textures.reshape(-1, 3), axis=0).tolist() == [[1, 2, 3]]
