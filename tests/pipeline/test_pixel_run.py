import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from perception.formats.cameras import write_camera
from perception.formats.configs import load_config, to_stored, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.formats.meshes import write_models
from perception.pipeline.budget import Budget
from perception.pipeline.config import Counts, RunConfig
from perception.pipeline.folder import RunFolder
from perception.pipeline.resume import with_earlier_defaults, with_stored_counts
from perception.pipeline.speed_probe import Speeds
from perception.pipeline.stage_configs import policy_config
from perception.report.schema import read_metrics
from perception.runtime.control.onnx_policy import open_policy

TINY_DEMO = [
    "demo",
    "--observation=pixels",
    "--set=counts={frames: 48, steps: 8, photos: 4, policy_iterations: 2, episodes: 2}",
    "--set=render.scene={pixels: {width: 64}, materials: {texture_count: 4}}",
    "--set=fit.model.network={backbone: test_resnet, pretrained: false, width: 16}",
    "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: [0.3]}}",
    "--set=policy={ppo: {num_envs: 8}, pixels: {num_envs: 4, num_steps_per_env: 10}, task: {seconds: 0.5}, videos: 0}",
]


def pixel_run(**config):
    return RunFolder(Path(), RunConfig(observation="pixels", **config))


def write_labelled_folder(dataset, folder, x_offset):
    """The frames that show the part, with labels that are wrong by `x_offset` metres."""
    rows = ["file,part_x,part_y,part_z"]
    for index in range(len(dataset)):
        frame = dataset[index]
        if frame.instances:
            write_image(folder / f"{index}.png", frame.rgb)
            x, y, z = frame.workcell.state[:3]
            rows.append(f"{index}.png,{x + x_offset},{y},{z}")
    (folder / "labels.csv").write_text("\n".join(rows))


@pytest.mark.e2e
def test_a_demo_goes_through_every_stage_and_resumes(sim2real, mistake, tmp_path):
    out = tmp_path / "run"
    printed = sim2real(*TINY_DEMO, "--out", out)
    assert "frames of the held-out simulated camera, the part's position is off by" in printed
    assert "Do not use this yet" in printed  # Eight steps teach nothing, and the verdict must say so.
    metrics = read_metrics(out / "metrics.json")
    assert metrics["observation"] == "pixels"
    assert metrics["policy"]["episodes"] == 2
    assert metrics["policy"]["camera_hz"] >= 10
    assert "sweep" not in metrics
    page = (out / "report.html").read_text()
    for picture in ("The predicted keypoints", "A photo and its nearest render", "One episode"):
        assert f'alt="{picture}"' in page

    models = [out / "encoder.onnx", out / "policy.onnx"]
    written = [path.stat().st_mtime_ns for path in models]
    (out / "report.html").unlink()
    sim2real(*TINY_DEMO, "--out", out)
    assert [path.stat().st_mtime_ns for path in models] == written
    assert (out / "report.html").is_file()
    assert "observation was pixels, now pose" in mistake(*TINY_DEMO, "--observation=pose", "--out", out)

    write_labelled_folder(Dataset(out / "stand_in/test"), tmp_path / "labelled", x_offset=10)
    assert "labelled photos" in sim2real("report", out, "--scene", tmp_path / "labelled")
    assert read_metrics(out / "metrics.json")["labelled_frames"]["mean_position_error_m"] == pytest.approx(10, abs=1.5)
    assert "Labelled photos" in (out / "report.html").read_text()

    (out / "encoder.onnx").unlink()
    sim2real("deploy", out, "--driver=sim", "--rig", tmp_path / "no_rig", "--seconds=0.2")
    (attempt,) = json.loads((out / "deploy/001/outcomes.json").read_text())["attempts"]
    assert attempt["frames"] == 2


@pytest.mark.e2e
def test_a_run_on_photos_with_depth_trains_a_policy_for_two_distorting_cameras(sim2real, workcell, mesh, tmp_path):
    camera = replace(workcell.camera.resized(192, 144), distortion=(-0.2, 0.05, 0.0, 0.0, 0.0))
    write_camera(tmp_path / "camera.json", camera)
    hand = workcell.arm.model.body(workcell.arm.model.site("tool").bodyid[0]).name
    wrist_camera = {"link": hand, "position": [0.05, 0, 0], "looks_at": [0.05, 0, 1], "up": [1, 0, 0]}
    write_yaml(tmp_path / "workcell.yaml", {"more_mounts": [wrist_camera]})
    part = write_models(tmp_path / "models", mesh)
    inputs = [f"--mesh={part}", f"--camera={tmp_path / 'camera.json'}", f"--workcell={tmp_path / 'workcell.yaml'}"]

    held_out = "--set=scene.pixels={width: 192, appearance: held_out, room_seed: 0}"
    sim2real("render", "--observation=pixels", *inputs, held_out, "--n=8", "--out", tmp_path / "frames")
    for index in range(0, 8, 2):  # The first camera's.
        frame = Dataset(tmp_path / "frames")[index]
        write_image(tmp_path / f"photos/{index}.png", frame.rgb)
        write_image(tmp_path / f"photos/depth/{index}.png", np.rint(frame.depth * 1000).astype(np.uint16))

    out = tmp_path / "run"
    sim2real("run", *TINY_DEMO[1:], *inputs, "--real", tmp_path / "photos", "--set=fit.data.inputs=rgbd", "--out", out)
    assert read_metrics(out / "metrics.json")["policy"]["episodes"] == 2
    policy = open_policy(out / "policy.onnx")
    assert list(policy.metadata["inputs"]) == ["images", "depth", "images_1", "depth_1", "joints", "state"]
    assert [entry["camera"]["distortion"] for entry in policy.cameras] == [list(camera.distortion)] * 2

    sim2real("deploy", out, "--driver=sim", "--rig", tmp_path / "no_rig", "--seconds=0.2")
    (attempt,) = json.loads((out / "deploy/001/outcomes.json").read_text())["attempts"]
    assert "a value is not a number" not in attempt["held_seconds"]
    assert (out / "deploy/001/overlays/001_1.jpg").is_file()


def test_the_printed_config_is_one_that_run_takes(sim2real, tmp_path):
    printed = sim2real("demo", "--observation=pixels", "--out", tmp_path, "--print-config")
    settings = yaml.safe_load(printed)
    assert settings["observation"] == "pixels"
    assert settings["policy"]["task"]["camera_hz"] >= 10
    assert None not in settings["counts"].values()
    (tmp_path / "given.yaml").write_text(printed)
    assert yaml.safe_load(sim2real("run", "-c", tmp_path / "given.yaml", "--print-config")) == settings


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("policy.pixels.num_env=4", "Did you mean policy.pixels.num_envs?"),
        ("render.scene.pixels.width=100", "multiple of 16"),
        ("policy.observation=pose", "give --observation"),
        ("render.robot=arm.xml", "Give --robot"),
        ("fit.data.inputs=rgbd", "Give --real"),
    ],
)
def test_a_wrong_key_stops_the_run_before_any_work(setting, message, mistake, tmp_path):
    assert message in mistake("demo", "--observation=pixels", f"--set={setting}", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_fewer_policy_iterations_shorten_the_stages_that_the_user_left_alone():
    policy = {"iterations": 100, "pixels": {"noise_episodes": 7}}
    full = policy_config(pixel_run(policy=policy))
    half = policy_config(pixel_run(policy=policy, counts=Counts(policy_iterations=50)))
    assert half.iterations == 50
    assert half.distil.iterations == pytest.approx(full.distil.iterations / 2, abs=0.5)
    assert half.pixels.imitation_iterations == pytest.approx(full.pixels.imitation_iterations / 2, abs=0.5)
    assert half.pixels.noise_episodes == 7
    assert policy_config(pixel_run(policy=policy, counts=Counts(policy_iterations=300))).distil == full.distil


@pytest.mark.parametrize("task", ["none", "reach", "lift"])
@pytest.mark.parametrize("slowness", [1, 3])
def test_a_plan_fills_its_minutes(task, slowness, workcell):
    speeds = Speeds(pixel=4e-7 * slowness, step=0.2 * slowness, image=0.008 * slowness, env_step=3e-5 * slowness)
    budget = Budget(pixel_run(task=task), speeds, workcell, photos=24)
    counts = budget.plan(900)
    assert budget.total(counts) == pytest.approx(0.97 * 900, rel=0.01)
    assert counts.steps * speeds.step > 0.3 * 900
    assert counts.photos == 24


def test_a_run_of_an_earlier_release_keeps_its_defaults(run, tmp_path):
    (tmp_path / "config.yaml").write_bytes((run / "config.yaml").read_bytes())
    config = load_config(RunConfig, tmp_path / "config.yaml")
    for _ in range(2):  # The second time, the stored config is that of this release.
        resumed = with_stored_counts(with_earlier_defaults(RunFolder(tmp_path, replace(config, counts=Counts()))))
        policy = policy_config(resumed)
        assert policy.ppo.critic_warm_up == 20
        assert (policy.task.actions, policy.workcell.servo) == ("relative", "file")
        assert policy.randomization.ranges.action_delay == (0, 0.08)
        write_yaml(tmp_path / "config.yaml", to_stored(resumed.config))


def test_a_run_that_stopped_before_its_encoder_was_scored_gets_no_report(run, mistake, tmp_path):
    write_yaml(tmp_path / "config.yaml", to_stored(RunConfig(observation="pixels", task="none")))
    metrics = json.loads((run / "metrics.json").read_text()) | {"observation": "pixels"}
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    assert "not finished" in mistake("report", tmp_path)
