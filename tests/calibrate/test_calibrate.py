import json
from dataclasses import replace

import numpy as np
import pytest

from perception.calibrate.search import default_settings, study_name
from perception.calibrate.space import PARAMETERS, to_parameters, to_settings
from perception.calibrate.viewpoints import aim_viewpoints
from perception.formats.configs import load_config, to_stored, write_yaml
from perception.formats.images import write_image
from perception.geometry.poses import invert
from perception.pipeline.config import RunConfig
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator, load_assets
from perception.scene.config import BinRanges, LightRanges, PartRanges, SceneConfig, ViewRanges
from perception.scene.sampler import Sampler


def test_the_space_round_trips(rng):
    point = {name: round(rng.uniform(*bounds), 3) for name, bounds in PARAMETERS.items()}
    assert to_parameters(to_settings(point)) == point


def test_viewpoint_ranges_are_recovered_from_poses(tiny_config, rng):
    assets = load_assets(tiny_config)
    view = ViewRanges(elevation_deg=(30, 50), roll_deg=(0, 15), distance=(5, 7), crop_prob=1)
    sampler = Sampler(SceneConfig(view, PartRanges(1, 0, 0, (0, 0), absent_prob=0)), assets)
    scenes = [sampler.training_view(rng) for _ in range(60)]
    aimed = aim_viewpoints(
        assets, [invert(scene.world_from_camera) @ scene.placed[0].world_from_mesh for scene in scenes]
    )
    assert aimed["view"]["elevation_deg"] == pytest.approx([20, 60], abs=3)
    assert aimed["view"]["roll_deg"] == pytest.approx([-10, 25], abs=3)
    assert aimed["view"]["distance"] == pytest.approx([4, 8.7], abs=0.4)
    assert aimed["part"]["upright"] > 0.6
    assert aimed["part"]["any"] == 0.05


def test_calibration_moves_towards_dim_grey_photos_and_resumes(tiny_config, sim2real, mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = tiny_config.scene
    lights, materials = (
        LightRanges(intensity=(0.1, 0.7), ambient=(0.1, 0.3)),
        replace(scene.materials, saturation=(0, 0.2)),
    )
    hidden = replace(tiny_config, seed=5, scene=replace(scene, lights=lights, materials=materials))
    for number, frame in enumerate(FrameGenerator(hidden, load_assets(hidden)).frames(range(48))):
        write_image(tmp_path / f"datasets/real/{number:03d}.png", frame.rgb)
    write_yaml(tmp_path / "tiny.yaml", to_stored(tiny_config))
    command = ["calibrate", "-c", "tiny.yaml", "--frames", 24, "--json", "found.json"]
    sim2real(*command, "--trials", 2)
    with (tmp_path / "runs/calibration/trials.log").open("a") as journal:
        journal.write('{"op_code":4,"work')  # As a kill leaves it.
    assert "There is no --encoder" in sim2real(*command, "--trials", 10)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["after"] < 0.8 * found["before"]
    assert (tmp_path / "runs/calibration/trials.log").read_text().count('"state":1') == 10
    render = load_config(RenderConfig, tmp_path / "runs/calibration/render.yaml")
    assert render == load_config(RunConfig, tmp_path / "runs/calibration/run.yaml").render
    assert render.scene.view == scene.view
    assert np.sum([render.scene.lights.intensity, render.scene.lights.ambient]) < np.sum(
        [scene.lights.intensity, scene.lights.ambient]
    )
    assert "Choose another --out" in mistake(*command, "--seed", 1)


def test_an_encoder_aims_the_viewpoints(run, sim2real, tmp_path, monkeypatch):
    monkeypatch.setattr("perception.calibrate.search._MIN_POSES", 4)
    monkeypatch.setattr("perception.calibrate.search._TRUSTED_CONFIDENCE", 0.15)
    inputs = ["--real", run / "stand_in/unlabelled", "--camera", run / "stand_in/camera.json"]
    small = ["--set=scene.view.size=64", "--trials=1", "--frames=4", "--out", tmp_path]
    sim2real("calibrate", *inputs, "--encoder", run / "encoder.onnx", *small)
    view = load_config(RenderConfig, tmp_path / "render.yaml").scene.view
    assert 3 < view.distance[0] < 5.9 < view.distance[1] < 10  # The stand-in camera is 5.9 diameters away,
    assert view.elevation_deg[0] < 48 < view.elevation_deg[1]  # and 48 degrees up.


def test_a_released_search_keeps_its_name():
    assert study_name(default_settings(SceneConfig()), 0) == "13692742b6d29550"
    assert study_name(default_settings(SceneConfig(bin=BinRanges(prob=1))), 0) != "13692742b6d29550"
