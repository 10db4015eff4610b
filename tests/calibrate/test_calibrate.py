"""`sim2real calibrate`, which fits the randomization ranges to photos."""

import json
from dataclasses import replace

import pytest

from perception.calibrate.space import PARAMETERS, default_settings, to_parameters, to_settings
from perception.calibrate.study import study_name
from perception.calibrate.viewpoints import fit_viewpoint_ranges
from perception.formats.configs import load_config, read_yaml, to_dict, write_yaml
from perception.formats.images import write_image
from perception.geometry.poses import invert
from perception.pipeline.config import RunConfig
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator, load_assets
from perception.scene.config import BinRanges, LightRanges, PartRanges, SceneConfig, ViewRanges
from perception.scene.sampler import Sampler

RELEASED_STUDY_NAME = "13692742b6d29550"
RELEASED_PARAMETER_NAMES = [
    "scene.lights.intensity.low",
    "scene.lights.intensity.high",
    "scene.lights.ambient.low",
    "scene.lights.ambient.high",
    "scene.lights.shadow_share",
    "scene.materials.saturation.low",
    "scene.materials.saturation.high",
    "scene.materials.brightness.low",
    "scene.materials.brightness.high",
    "scene.materials.background_tile.low",
    "scene.materials.background_tile.high",
    "scene.materials.background_textured_share",
    "scene.materials.textured_share",
    "scene.clutter.occluded_share",
    "augment.blur_share",
    "augment.jpeg_share",
    "augment.noise",
    "augment.white_balance",
    "augment.exposure",
]


def test_a_released_search_keeps_its_study_name_and_its_parameters():
    assert study_name(default_settings(SceneConfig()), 0) == RELEASED_STUDY_NAME
    assert study_name(default_settings(SceneConfig(bin=BinRanges(prob=1))), 0) != RELEASED_STUDY_NAME
    assert list(PARAMETERS) == RELEASED_PARAMETER_NAMES


def test_the_space_round_trips(rng):
    point = {name: round(rng.uniform(low, high), 3) for name, (low, high) in PARAMETERS.items()}
    assert to_parameters(to_settings(point)) == point


def test_viewpoint_ranges_are_recovered_from_poses(tiny_config, rng):
    assets = load_assets(tiny_config)
    view = ViewRanges(elevation_deg=(30, 50), roll_deg=(0, 15), distance=(5, 7), crop_prob=1)
    always_upright = PartRanges(upright=1, resting=0, any=0, tilt_deg=(0, 0), absent_prob=0)
    sampler = Sampler(SceneConfig(view, always_upright), assets)
    scenes = [sampler.sample(rng) for _ in range(60)]
    poses = [invert(scene.world_from_camera) @ scene.placed[0].world_from_mesh for scene in scenes]

    ranges = fit_viewpoint_ranges(assets, poses)
    # The margins are 10 degrees on the angles, and a factor of 1.25 on the distance.
    assert ranges["view"]["elevation_deg"] == pytest.approx([20, 60], abs=3)
    assert ranges["view"]["roll_deg"] == pytest.approx([-10, 25], abs=3)
    assert ranges["view"]["distance"] == pytest.approx([4, 8.7], abs=0.4)
    assert ranges["part"]["upright"] > 0.6
    assert ranges["part"]["any"] == 0.05


def write_dim_grey_photos(config, folder):
    lights = LightRanges(intensity=(0.1, 0.7), ambient=(0.1, 0.3))
    materials = replace(config.scene.materials, saturation=(0, 0.2))
    photo_config = replace(config, seed=5, scene=replace(config.scene, lights=lights, materials=materials))
    generator = FrameGenerator(photo_config, load_assets(photo_config))
    for number, frame in enumerate(generator.frames(range(48))):
        write_image(folder / f"{number:03d}.png", frame.rgb)


def total_light(scene):
    return sum(scene.lights.intensity) + sum(scene.lights.ambient)


@pytest.mark.e2e
def test_calibration_moves_towards_dim_grey_photos_and_resumes(tiny_config, sim2real, mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dim_grey_photos(tiny_config, tmp_path / "datasets/real")
    write_yaml(tmp_path / "tiny.yaml", to_dict(tiny_config))
    out = tmp_path / "runs/calibration"
    command = ["calibrate", "-c", "tiny.yaml", "--frames", 24, "--json", "result.json"]

    sim2real(*command, "--trials", 2)
    with (out / "trials.log").open("a") as journal:
        journal.write('{"op_code":4,"work')  # As a kill leaves it.
    assert "There is no --encoder" in sim2real(*command, "--trials", 10)
    complete_trials = (out / "trials.log").read_text().count('"state":1')
    assert complete_trials == 10

    result = json.loads((tmp_path / "result.json").read_text())
    assert result["after"] < 0.8 * result["before"]
    calibrated = load_config(RenderConfig, out / "render.yaml")
    assert calibrated == load_config(RunConfig, out / "run.yaml").render
    assert calibrated.scene.view == tiny_config.scene.view
    assert total_light(calibrated.scene) < total_light(tiny_config.scene)
    assert "shadow_share" in read_yaml(out / "render.yaml")["scene"]["lights"]  # Files keep the stored spelling.

    assert "Choose another --out" in mistake(*command, "--seed", 1)


def test_an_encoders_poses_set_the_viewpoint_ranges(run, sim2real, tmp_path, monkeypatch):
    monkeypatch.setattr("perception.calibrate.search._MIN_POSES", 4)
    monkeypatch.setattr("perception.calibrate.search._MIN_CONFIDENCE", 0.15)
    photos = ["--real", run / "stand_in/unlabelled", "--camera", run / "stand_in/camera.json"]
    small_search = ["--set=scene.view.size=64", "--trials=1", "--frames=4"]
    sim2real("calibrate", *photos, *small_search, "--encoder", run / "encoder.onnx", "--out", tmp_path)

    # The held-out simulated camera is 5.9 diameters from the part, at an elevation of 48 degrees.
    view = load_config(RenderConfig, tmp_path / "render.yaml").scene.view
    assert 3 < view.distance[0] < 5.9 < view.distance[1] < 10
    default_low, default_high = ViewRanges().elevation_deg
    assert default_low < view.elevation_deg[0] < 48 < view.elevation_deg[1] < default_high
