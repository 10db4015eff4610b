"""The user's own clutter."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.meshes import write_models
from perception.render.frame_generator import FrameGenerator, load_assets
from perception.render.job import render_dataset
from perception.scene.sampler import Sampler


@pytest.fixture
def config(tiny_config, mesh, tmp_path):
    """Its clutter is a folder with the part itself, a green block and a file that is no mesh."""
    part_file = write_models(tmp_path / "models", mesh)
    block = trimesh.creation.box((90, 70, 60))
    block.visual.vertex_colors = (0, 255, 0, 255)
    block.export(part_file.with_name("block.PLY"), file_type="ply")
    return replace(tiny_config, mesh=part_file, clutter_meshes=(part_file.parent,))


def test_clutter_lies_on_the_ground_beside_the_part_which_is_not_among_it(config, rng):
    assets = load_assets(config)
    (block,) = assets.clutter_meshes
    sampler = Sampler(config.scene, assets)
    for _ in range(20):
        placed = sampler.sample(rng).placed[-1]
        assert assets.meshes[placed.mesh] is block
        corners = block.part.vertices @ placed.world_from_mesh[:3, :3].T + placed.world_from_mesh[:3, 3]
        assert corners[:, 2].min() == pytest.approx(0, abs=1e-9)
        assert 0.08 < np.linalg.norm(corners.mean(axis=0)[:2]) < 0.25


def test_clutter_is_drawn_and_gets_no_label(config):
    def green_pixels(frames):
        return sum(
            int(((frame.rgb[..., 1] > 60) & (frame.rgb[..., [0, 2]].max(axis=2) == 0)).sum()) for frame in frames
        )

    matte = replace(config.scene.materials, specular=(0, 0))
    config = replace(config, scene=replace(config.scene, materials=matte))
    frames = list(FrameGenerator(config, load_assets(config)).frames(range(16)))
    without = replace(config, clutter_meshes=())
    assert green_pixels(frames) > 500 + green_pixels(FrameGenerator(without, load_assets(without)).frames(range(16)))
    assert max(len(frame.instances) for frame in frames) == 1


def test_a_dataset_resumes_with_its_clutter_moved_but_not_without_it(config, tmp_path):
    out = tmp_path / "data"
    render_dataset(config, 2, out, workers=1)
    moved = shutil.copy(config.mesh.with_name("block.PLY"), tmp_path)
    render_dataset(replace(config, clutter_meshes=(tmp_path / moved,)), 2, out, workers=1)
    with pytest.raises(UserError, match="clutter"):
        render_dataset(replace(config, clutter_meshes=()), 2, out, workers=1)


def test_clutter_that_cannot_be_drawn_is_refused(mistake, config, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "holds no mesh" in mistake("preview", "--clutter", tmp_path / "empty")
    assert "Leave out --clutter" in mistake("preview", "--observation=pixels", "--clutter", config.mesh)


def test_clutter_lies_in_the_pile_and_is_metal_only_beside_a_metal_part(config, rng):
    assets = load_assets(config)
    (block,) = assets.clutter
    assets = replace(assets, clutter=[replace(block, mesh=replace(block.mesh, colours=None))])
    part = replace(config.scene.part, instances=(2, 2), absent_prob=0, metal_prob=0.5)
    clutter = replace(config.scene.clutter, target_prob=0)
    sampler = Sampler(replace(config.scene, part=part, clutter=clutter, bin=replace(config.scene.bin, prob=1)), assets)

    scenes = [sampler.sample(rng) for _ in range(30)]

    assert all([placed.mesh for placed in scene.placed] == [0, 0, 1] for scene in scenes)
    assert np.abs(scenes[0].placed[2].world_from_mesh[:2, 3]).max() < 1.3 * assets.mesh.part.diameter
    materials = {(scene.placed[0].material.is_metal, scene.placed[2].material.is_metal) for scene in scenes}
    assert materials == {(False, False), (True, False), (True, True)}


def test_a_hard_negative_frames_the_clutter_and_has_no_part(config):
    clutter = replace(config.scene.clutter, target_prob=1, occlusion_prob=0, distractors=(0, 0))
    view = replace(config.scene.view, crop_prob=1, elevation_deg=(80, 88))
    config = replace(config, scene=replace(config.scene, clutter=clutter, view=view))
    for frame in FrameGenerator(config, load_assets(config)).frames(range(6)):
        red, green, blue = frame.rgb[16:32, 16:32].reshape(-1, 3).T.astype(int)
        assert np.mean(green > np.maximum(red, blue) + 30) > 0.5
        assert not frame.instances
