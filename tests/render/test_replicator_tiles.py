"""Many frames in each step of Replicator, on the fake Isaac Sim."""

from dataclasses import replace

import numpy as np
import pytest

from perception.formats.dataset import Dataset
from perception.render.config import RenderConfig, ReplicatorConfig
from perception.render.frame_generator import load_assets, sample_scene
from perception.render.replicator import layout
from perception.render.replicator.layout import group_into_steps, plan_mosaic
from perception.render.replicator.shared_scenes import SharedScenes, part_scene_bounds
from perception.render.warp_renderer import WarpRenderer
from perception.scene.sampler import Sampler


@pytest.fixture(scope="module")
def assets(tiny_config):
    return load_assets(tiny_config)


@pytest.mark.parametrize(
    ("frame_size", "max_tiles", "tiles", "tile_size"),
    [
        ((96, 96), 1, 1, (600, 600)),
        ((96, 96), 16, 16, (150, 150)),
        ((96, 96), 64, 64, (144, 144)),
        ((128, 96), 2, 2, (800, 600)),
        ((640, 480), 16, 4, (960, 720)),
    ],
)
def test_a_mosaic_is_large_enough_for_dlss_and_small_enough_for_the_card(frame_size, max_tiles, tiles, tile_size):
    assert plan_mosaic(*frame_size, max_tiles) == layout.Mosaic(tiles, tile_size)


@pytest.mark.parametrize("appearances", [1, 2])
def test_frames_fill_whole_steps_and_depend_only_on_their_number(appearances, tiny_config, assets):
    config = replace(tiny_config, appearances=appearances)
    sampler = SharedScenes(config, assets)
    scenes = {number: sampler.scene(number) for number in range(64)}
    assert [len(step) for step in group_into_steps(scenes, tiles=16, copies=4)] == [16] * 4
    assert len({scene.ambient.tobytes() for scene in scenes.values()}) == 4
    assert len({scene.world_from_camera.tobytes() for scene in scenes.values()}) == 64 // appearances

    alone = SharedScenes(config, assets).scene(37)
    assert np.array_equal(alone.world_from_camera, scenes[37].world_from_camera)
    assert np.array_equal(alone.ambient, scenes[37].ambient)


def test_one_tile_and_one_view_give_the_scenes_of_the_first_release(tiny_config, assets):
    config = replace(tiny_config, appearances=2, replicator=ReplicatorConfig(tiles=1, views=1))
    for number in range(4):
        scene = SharedScenes(config, assets).scene(number)
        expected = sample_scene(number, config, Sampler(config.scene, assets))
        assert np.array_equal(scene.world_from_camera, expected.world_from_camera)
        assert np.array_equal(scene.ambient, expected.ambient)
        assert len(scene.shapes) == len(expected.shapes)


@pytest.mark.parametrize("release", ["5", "6"])
def test_every_tile_has_the_labels_that_warp_gives(
    release, fake_isaac, sim2real, tiny_config_file, tiny_config, assets, tmp_path
):
    fake_isaac.set_release(release)
    printed = sim2real(
        "render", "--n=20", "-c", tiny_config_file, "--isaac-python", fake_isaac.python, "--out", tmp_path
    )
    assert "failed" not in printed
    assert ("Isaac Sim 5 draws one frame in each step" in printed) == (release == "5")
    first_empty_step = 1
    assert len(fake_isaac.events("step")) == first_empty_step + (20 if release == "5" else 2)

    scenes = list(map(SharedScenes(tiny_config, assets).scene, range(20)))
    warp_frames = WarpRenderer(assets, part_scene_bounds(tiny_config, assets).capacity).draw(scenes)
    wrong_pixels = 0
    visible_pixels = 0
    for frame, warp_frame in zip(Dataset(tmp_path), warp_frames, strict=True):
        assert np.mean(np.abs(frame.depth - warp_frame.depth) <= 0.03 * warp_frame.depth) > 0.85  # The sky is 0.
        for instance, expected in zip(frame.instances, warp_frame.instances, strict=True):
            assert np.allclose(instance.camera_from_part, expected.camera_from_part, atol=1e-6)
            wrong_pixels += (instance.visible ^ expected.visible).sum()
            visible_pixels += expected.visible.sum()
    assert wrong_pixels < 0.03 * visible_pixels


def test_tiles_in_another_order_are_noticed_and_drawn_again(fake_isaac, sim2real, tiny_config_file, tmp_path):
    fake_isaac.inject_fault("tile order", first_step=1, steps=1)
    printed = sim2real(
        "render", "--n=16", "-c", tiny_config_file, "--isaac-python", fake_isaac.python, "--out", tmp_path
    )
    assert "shows a part that is not there" in printed
    assert "stored twice" not in printed
    assert len(fake_isaac.events("step")) == 2 + 4


@pytest.mark.e2e
def test_a_frame_costs_under_a_tenth_of_an_untiled_one(fake_isaac, sim2real, tmp_path, monkeypatch):
    """At the default sizes. The untiled cost is that of the first release, without its viewport."""
    monkeypatch.setattr(layout, "MIN_MOSAIC_SIDE", 600)
    settings = ["--set=scene.materials.texture_count=4", "--isaac-python", fake_isaac.python]
    sim2real("render", "--n=160", *settings, "--out", tmp_path)
    steps, pixels = fake_isaac.take_cost()
    assert steps / 160 <= 0.1
    assert pixels / 160 <= 0.1 * 600 * 600 * RenderConfig().replicator.subframes


def test_a_long_render_states_its_time_with_each_renderer(
    fake_isaac, sim2real, tiny_config_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("perception.render.job.render_dataset", lambda *arguments: None)
    command = ["render", "-c", tiny_config_file, "--isaac-python", fake_isaac.python, "--out", tmp_path]
    assert "take about" not in sim2real(*command, "--n=100")
    printed = sim2real(*command, "--n=250000")
    assert "250,000 frames will take about 42 minute(s) with Isaac Sim Replicator" in printed
    assert "would take about" in printed.partition("with MuJoCo Warp")[0]
