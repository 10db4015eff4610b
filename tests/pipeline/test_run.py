import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from perception.formats.configs import load_config
from perception.formats.meshes import write_models
from perception.pipeline.budget import Budget, Pacer, Speeds
from perception.pipeline.config import Counts, RunConfig
from perception.pipeline.folder import RunFolder


def test_the_demos_policy_reaches_by_sight(run):
    policy = json.loads((run / "metrics.json").read_text())["policy"]
    assert policy["success_percent"] >= 50
    assert policy["with_other_episodes_frames"]["median_distance_m"] > 2 * policy["median_distance_m"]


def test_a_stopped_run_redoes_only_what_is_missing(run, demo_arguments, sim2real, mistake, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for name in ("policy.onnx", "report.html"):
        (copy / name).unlink()
    kept = {
        name: (copy / name).stat().st_mtime_ns for name in ("encoder.onnx", "encoder/last.ckpt", "policy/policy.ckpt")
    }
    assert "simulated stand-in" in sim2real(*demo_arguments, "--out", copy)
    assert (copy / "policy.onnx").read_bytes() == (run / "policy.onnx").read_bytes()
    assert (copy / "report.html").is_file()
    assert kept == {name: (copy / name).stat().st_mtime_ns for name in kept}
    assert "minutes was 13.0, now 5.0" in mistake(*demo_arguments, "--out", copy, "--minutes", 5)


def test_a_run_on_the_users_files_probes_and_saves_its_counts(run, mesh, sim2real, tmp_path):
    inputs = ["--mesh", write_models(tmp_path, mesh), "--object-id", 4, "--camera", run / "stand_in/camera.json"]
    small = ["--set=render.scene.view.size=48", "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: []}}"]
    out = tmp_path / "run"
    sim2real(
        "run", *inputs, "--real", run / "stand_in/unlabelled", "--task", "none", "--minutes", 0.1, "--out", out, *small
    )
    counts, metrics = load_config(RunConfig, out / "config.yaml").counts, json.loads((out / "metrics.json").read_text())
    assert (metrics["training"]["frames"], metrics["training"]["planned_steps"]) == (counts.frames, counts.steps)
    assert (out / "synthetic/models/obj_000004.ply").is_file()
    assert [path.name for path in out.glob("*.onnx")] == ["encoder.onnx"]


@pytest.mark.parametrize("slowness", [1, 3])
def test_a_plan_fills_its_minutes_on_fast_and_slow_machines(slowness, workcell):
    speeds = Speeds(pixel=1e-6 * slowness, step=0.15 * slowness, image=0.006 * slowness)
    budget = Budget(RunFolder(Path(), RunConfig()), speeds, workcell, photos=100)
    counts = budget.plan(2400)
    assert 0.7 * 2400 < counts.steps * speeds.step + budget.after_training(counts) < 0.95 * 2400
    assert counts.episodes == 100
    fixed = Budget(RunFolder(Path(), replace(RunConfig(), counts=Counts(frames=300))), speeds, workcell, 100).plan(2400)
    assert fixed.frames == 300
    assert fixed.steps > counts.steps


@pytest.mark.parametrize(("surveys", "seconds_ahead"), [([0.12, 0.5, 0.8], 2 * 1.3 * 20.5), ([0.5], 50)])
def test_the_pacer_revises_once_and_later_cuts_only_the_tail(surveys, seconds_ahead, monkeypatch):
    trainer, now = SimpleNamespace(global_step=0, max_steps=1000, should_stop=False), [0.0]
    monkeypatch.setattr("perception.pipeline.budget.time", SimpleNamespace(monotonic=lambda: now[0]))
    pacer = Pacer(end=550, step=0.625, survey=62.5, surveys=surveys, afterwards=125)  # Each a quarter too long.

    def train(seconds_per_step):
        trainer.should_stop = False
        while not trainer.should_stop and trainer.global_step < trainer.max_steps:
            trainer.global_step, now[0] = trainer.global_step + 1, now[0] + seconds_per_step
            now[0] += 20 * (trainer.global_step == 120)  # A survey.
            pacer.on_train_batch_end(trainer)
        return trainer.global_step

    assert train(0.5) == 200
    assert pacer.revised_steps == pytest.approx(200 + 0.97 * (330 - seconds_ahead) / 0.5, abs=1)
    trainer.max_steps = 780
    assert train(5.0) == 664  # Far too slow, but it still anneals through 85% of the steps.


def test_bad_inputs_stop_a_run_before_any_work(run, mesh, mistake, tmp_path):
    (tmp_path / "c.json").write_text('{"width": 64, "height": 48, "fx": 50, "fy": 50, "cx": 32, "cy": 24}')
    command = [
        "run",
        "--mesh",
        write_models(tmp_path, mesh),
        "--real",
        run / "stand_in/unlabelled",
        "--out",
        tmp_path / "r",
    ]
    assert "--camera" in mistake(*command)
    assert "camera is for 64x48" in mistake(*command, "--camera", tmp_path / "c.json")
    assert not (tmp_path / "r").exists()
    assert "holds other files" in mistake("demo", "--out", tmp_path)
