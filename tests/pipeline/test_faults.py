"""Kills, full disks, damage and rivals, through the commands."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

from perception.errors import UserError
from perception.formats.checkpoints import read_checkpoint, restore_from_spare, stamp, write_checkpoint
from perception.formats.files import atomic, locked, write_bytes
from perception.formats.recordings import write_video

TINY = [
    "demo",
    "--set=counts={frames: 64, steps: 12, photos: 2, policy_iterations: 12, episodes: 2}",
    "--set=render={shard_size: 16, scene: {view: {size: 48}, materials: {texture_count: 4}}}",
    "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: [0.3]}}",
    "--set=policy={perception_noise_frames: 2, ppo: {arms: 8}, task: {seconds: 0.5}}",
]


@contextmanager
def room_for(size):
    """The system then refuses to write a file past `size` bytes, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def finished(folder):
    patterns = "synthetic/*.tar", "*.onnx", "stand_in/camera.json"
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in folder.glob(pattern)}


def test_a_run_that_is_killed_in_each_stage_ends_and_redoes_nothing(tmp_path, sim2real, mistake):
    out, kept = tmp_path / "run", {}
    marks = ["synthetic/shard-000000.tar", "encoder/best.ckpt", "encoder.onnx", "policy/policy.yaml", "policy.onnx"]
    for mark in marks:
        with subprocess.Popen([sys.executable, "-m", "perception", *TINY, "--out", out]) as job:
            while not (out / mark).exists():
                assert job.poll() is None
                time.sleep(0.02)
            time.sleep(0.1 * (mark == marks[0]))  # For the manifest, which says that the shard is finished.
            with pytest.raises(UserError, match="Another job"), locked(out):
                pass
            job.kill()
        assert kept.items() <= finished(out).items()
        listed = json.loads((out / "synthetic/manifest.json").read_text())["shards"]
        kept = {path: at for path, at in finished(out).items() if path.suffix != ".tar" or path.name in listed}
    assert not (out / "report.html").exists()
    assert "not finished" in mistake("report", out)
    assert "Do not use this yet" in sim2real(*TINY, "--out", out)
    assert kept.items() <= finished(out).items()
    assert json.loads((out / "metrics.json").read_text())["training"]["steps"] == 12
    # Another encoder leaves no figure or policy of the first in use.
    sim2real("export", min(out.glob("encoder/candidates/*.ckpt")), "--out", out / "encoder.onnx")
    metrics = json.loads((out / "metrics.json").read_text())
    (out / "metrics.json").write_text(json.dumps(metrics | {"photos": metrics["photos"] | {"found": 99}}))
    assert "99 of" not in sim2real(*TINY, "--out", out)
    assert (out / "policy.1/policy.ckpt").is_file()
    assert (out / "policy.1.onnx").read_bytes() != (out / "policy.onnx").read_bytes()


@pytest.mark.parametrize("unnoted", [("encoder_export", "policy_export"), ("policy_training", "policy_export")])
def test_an_unnoted_export_is_kept_unless_training_went_on(run, demo_arguments, sim2real, tmp_path, unnoted):
    copy = shutil.copytree(run, tmp_path / "copy")
    metrics, before = json.loads((copy / "metrics.json").read_text()), finished(copy)
    for name in unnoted:
        del metrics["seconds"][name]
    (copy / "metrics.json").write_text(json.dumps(metrics))
    sim2real(*demo_arguments, "--out", copy)
    rewritten = [path.name for path, at in before.items() if path.stat().st_mtime_ns != at]
    assert rewritten == (["policy.onnx"] if "policy_training" in unnoted else [])
    assert set(unnoted) <= set(json.loads((copy / "metrics.json").read_text())["seconds"])


def test_a_damaged_run_mends_itself_to_the_same_models(run, demo_arguments, sim2real, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for name in ("encoder/last.ckpt", "encoder/best.ckpt", "policy/policy.ckpt"):
        flip_a_bit(copy / name)
    for name in ("encoder.onnx", "policy.onnx"):
        os.truncate(copy / name, 5000)
    shutil.copy(copy / "stand_in/unlabelled/000000.jpg", copy / "stand_in/unlabelled/more.jpg")
    said = sim2real(*demo_arguments, "--out", copy)
    assert said.count("its spare takes its place") == 2
    assert "photos was 8, now 9" in said
    assert (copy / "encoder.onnx").read_bytes() == (run / "encoder.onnx").read_bytes()
    assert onnx.load(copy / "policy.onnx").graph == onnx.load(run / "policy.onnx").graph
    assert (copy / "encoder/last.1.ckpt").is_file()


def test_a_flipped_bit_in_a_checkpoint_is_never_loaded(tmp_path):
    import torch

    path, content = tmp_path / "policy.ckpt", stamp("policy") | {"weights": torch.ones(10_000)}
    write_checkpoint(path, content)
    flip_a_bit(path)
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(path)
    with pytest.raises(UserError, match="no spare"):
        restore_from_spare(path)
    write_checkpoint(path, content, spare=True)
    path.unlink()
    restore_from_spare(path)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named_and_loses_nothing(dataset, sim2real, mistake, tmp_path):
    out = tmp_path / "fit"
    fit = ["fit", f"--data.synthetic={dataset.folder}", "--data.real=null", "--data.batch_size=4"]
    fit += [f"--trainer.default_root_dir={out}", "--trainer.max_steps"]
    sim2real(*fit, 2)
    before = {path: path.read_bytes() for path in out.glob("*.ckpt")}
    export = "export", out / "best.ckpt"
    render = "render", "--n", 300, "--workers", 1, "--set=scene.view.size=48", "--out", tmp_path / "data"
    for command, name in (([*fit, 4], ".ckpt"), (export, "encoder.onnx"), (render, "shard-000000.tar")):
        with room_for(2_000_000):
            message = mistake(*command)
        assert "no room for" in message
        assert name in message
    assert {path: path.read_bytes() for path in out.glob("*.ckpt")} == before
    assert not list(tmp_path.rglob("*.partial"))
    assert "at step 2" in sim2real(*fit, 4)


def test_a_video_that_did_not_fit_is_not_passed_off_as_written(tmp_path, rng):
    frames = list(rng.integers(256, size=(150, 240, 320, 3), dtype=np.uint8))
    with room_for(1_000_000), pytest.raises(UserError, match="space"):
        write_video(tmp_path / "film.mp4", frames, 10)


def test_two_jobs_cannot_mix_one_file_and_an_earlier_model_is_kept(tmp_path):
    path = tmp_path / "model.onnx"
    for content in (b"first", b"first", b"second"):
        with atomic(path, keep_earlier=True) as partial:
            partial.write_bytes(content)
            with pytest.raises(UserError, match="Another job"):
                write_bytes(path, b"a rival's")
    assert {it.name: it.read_bytes() for it in tmp_path.iterdir()} == {
        "model.onnx": b"second",
        "model.1.onnx": b"first",
    }


def test_with_no_network_the_weights_are_named(dataset, tmp_path):
    with socket.socket() as closed:  # Bound, and not listening.
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        command = ["fit", f"--data.synthetic={dataset.folder}", "--data.real=null", "--data.batch_size=4"]
        impatient = "import time; time.sleep = lambda _: None; from perception.cli import main; main()"  # It retries.
        ended = subprocess.run(
            [sys.executable, "-c", impatient, *command],
            env=os.environ | hub | {"NO_PROXY": "127.0.0.1"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False)
    assert "weights come from huggingface.co" in ended.stderr
