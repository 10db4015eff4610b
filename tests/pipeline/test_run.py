import json
import shutil

import numpy as np
import onnx
import pytest

from perception.formats.configs import load_config
from perception.formats.meshes import write_models
from perception.pipeline.config import RunConfig


def modification_times(folder, *names):
    return {name: (folder / name).stat().st_mtime_ns for name in names}


@pytest.mark.e2e
def test_a_demo_trained_from_the_start_reaches_by_vision(sim2real, tmp_path):
    sim2real(
        "demo",
        "--set=counts={frames: 1000, steps: 300, photos: 8, policy_iterations: 60, episodes: 6}",
        "--set=render.scene={view: {size: 64, elevation_deg: [30, 65]}, materials: {texture_count: 24}}",
        "--set=fit.data={batch_size: 16, photos: {pseudo_label_rounds: [0.7], trusted_confidence: 0.2}}",
        "--set=policy.perception_noise_frames=10",
        f"--out={tmp_path}",
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    policy = metrics["policy"]
    assert policy["success_percent"] >= 50
    assert policy["with_other_episodes_frames"]["median_distance_m"] > 2 * policy["median_distance_m"]

    source_only, adapted = metrics["training"]["candidates"]
    assert source_only["source_only"]
    assert adapted["chosen"]
    assert list(metrics["photos"]["adaptation"]) == ["before", "after"]
    assert list(metrics["photos"]["gap"]) == ["resnet18.a1_in1k", "encoder.onnx"]
    assert metrics["stand_in_scene"]["mspd_recall"] > 40
    assert metrics["stand_in_scene"]["mask_iou"] > 0.4

    report = (tmp_path / "report.html").read_text()
    assert 'alt="One episode"' in report
    assert 'alt="Success against each parameter"' in report

    float_path = tmp_path / "encoder.onnx"
    int8_path = tmp_path / "int8.onnx"
    sim2real("export", float_path, "--int8", "--real", tmp_path / "stand_in/unlabelled", "--out", int8_path)
    assert int8_path.stat().st_size < 0.4 * float_path.stat().st_size


def test_a_stopped_run_redoes_only_what_is_missing(run, demo_arguments, sim2real, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "policy.onnx").unlink()
    finished = ("encoder.onnx", "encoder/last.ckpt", "policy/policy.ckpt")
    before = modification_times(copy, *finished)
    assert "held-out simulated camera" in sim2real(*demo_arguments, "--out", copy)
    assert (copy / "report.html").is_file()
    assert modification_times(copy, *finished) == before

    def weights(path):
        arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
        return sorted(float(np.abs(array).sum()) for array in arrays if array.size > 100)

    assert weights(copy / "policy.onnx") == weights(run / "policy.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--minutes=5", "minutes was 13.0, now 5.0"),
        ("--set=fit.data.batch_size=8", "fit.data.batch_size was 16, now 8"),
        ("--set=fit.model.weight_decay=0.1", "fit.model.weight_decay was 0.05, now 0.1"),
        ("--set=policy.ppo.discount=0.5", "policy.ppo.gamma was 0.9, now 0.5"),
    ],
)
def test_resuming_with_other_settings_names_the_key(change, message, run, demo_arguments, mistake, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    assert message in mistake(*demo_arguments, change, "--out", tmp_path)


def test_a_run_on_the_users_files_probes_and_saves_its_counts(run, mesh, sim2real, tmp_path):
    out = tmp_path / "run"
    printed = sim2real(
        "run",
        *("--mesh", write_models(tmp_path, mesh), "--object-id", 4),
        *("--real", run / "stand_in/unlabelled", "--camera", run / "stand_in/camera.json"),
        *("--task", "none", "--minutes", 0.1, "--out", out),
        "--set=render.scene={view: {size: 48}, materials: {texture_count: 4}}",
        "--set=fit.model.network={backbone: test_resnet, pretrained: false, width: 16, points: 64}",
        "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: []}}",
    )
    assert printed.index("too few for a useful model") < printed.index("Rendering 200 frames")
    counts = load_config(RunConfig, out / "config.yaml").counts
    training = json.loads((out / "metrics.json").read_text())["training"]
    assert (training["frames"], training["planned_steps"]) == (counts.frames, counts.steps)
    assert (out / "synthetic/models/obj_000004.ply").is_file()
    assert [path.name for path in out.glob("*.onnx")] == ["encoder.onnx"]


def test_bad_inputs_stop_a_run_before_any_work(run, mesh, mistake, tmp_path):
    (tmp_path / "c.json").write_text('{"width": 64, "height": 48, "fx": 50, "fy": 50, "cx": 32, "cy": 24}')
    out = tmp_path / "out"
    command = ["run", "--mesh", write_models(tmp_path, mesh), "--real", run / "stand_in/unlabelled", "--out", out]
    assert "--camera" in mistake(*command)
    assert "camera is for 64x48" in mistake(*command, "--camera", tmp_path / "c.json")
    assert not out.exists()
    assert "holds other files" in mistake("demo", "--out", tmp_path)
