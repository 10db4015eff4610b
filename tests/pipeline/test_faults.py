"""Kills, full disks, damaged files and competing jobs, through the commands."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch

from perception.errors import UserError
from perception.formats.checkpoints import checkpoint_header, read_checkpoint, restore_from_spare, write_checkpoint
from perception.formats.files import atomic, locked, write_bytes
from perception.formats.recordings import write_video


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
    """In the checkpoint's largest member. One in the zip file's padding would be harmless."""
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda member: member.file_size)
        data = archive.read(largest)
    content = bytearray(path.read_bytes())
    content[content.index(data) + len(data) // 2] ^= 1
    path.write_bytes(content)


def finished(folder):
    """The modification time of each result that a resumed run must not make again."""
    patterns = "synthetic/*.tar", "*.onnx", "stand_in/camera.json"
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in folder.glob(pattern)}


@pytest.mark.e2e
def test_a_run_that_is_killed_in_each_stage_ends_and_redoes_nothing(tiny_demo_arguments, tmp_path, sim2real, mistake):
    out = tmp_path / "run"
    command = [*tiny_demo_arguments, "--out", out]
    kept = {}
    marks = ["synthetic/shard-000000.tar", "encoder/best.ckpt", "encoder.onnx", "policy/policy.yaml", "policy.onnx"]
    for mark in marks:
        with subprocess.Popen([sys.executable, "-m", "perception", *command]) as job:
            while not (out / mark).exists():
                assert job.poll() is None
                time.sleep(0.02)
            if mark == marks[0]:
                time.sleep(0.1)  # For the manifest, which says that the shard is finished.
            with pytest.raises(UserError, match="Another job"), locked(out):
                pass
            job.kill()
        assert kept.items() <= finished(out).items()
        listed = json.loads((out / "synthetic/manifest.json").read_text())["shards"]
        kept = {path: mtime for path, mtime in finished(out).items() if path.suffix != ".tar" or path.name in listed}
    assert not (out / "report.html").exists()
    assert "not finished" in mistake("report", out)
    assert "Do not use this yet" in sim2real(*command)
    assert kept.items() <= finished(out).items()
    assert json.loads((out / "metrics.json").read_text())["training"]["steps"] == 12
    # Another encoder leaves no figure or policy of the first in use.
    sim2real("export", min(out.glob("encoder/candidates/*.ckpt")), "--out", out / "encoder.onnx")
    metrics = json.loads((out / "metrics.json").read_text())
    (out / "metrics.json").write_text(json.dumps(metrics | {"photos": metrics["photos"] | {"found": 99}}))
    assert "99 of" not in sim2real(*command)
    assert (out / "policy.1/policy.ckpt").is_file()
    assert (out / "policy.1.onnx").read_bytes() != (out / "policy.onnx").read_bytes()


@pytest.mark.parametrize("unrecorded", [("encoder_export", "policy_export"), ("policy_training", "policy_export")])
def test_an_unrecorded_export_is_kept_unless_training_went_on(run, demo_arguments, sim2real, tmp_path, unrecorded):
    copy = shutil.copytree(run, tmp_path / "copy")
    metrics = json.loads((copy / "metrics.json").read_text())
    before = finished(copy)
    for name in unrecorded:
        del metrics["seconds"][name]
    (copy / "metrics.json").write_text(json.dumps(metrics))
    sim2real(*demo_arguments, "--out", copy)
    rewritten = [path.name for path, mtime in before.items() if path.stat().st_mtime_ns != mtime]
    assert rewritten == (["policy.onnx"] if "policy_training" in unrecorded else [])
    assert set(unrecorded) <= set(json.loads((copy / "metrics.json").read_text())["seconds"])


@pytest.mark.e2e
def test_a_damaged_run_repairs_itself_to_the_same_models(tiny_demo_arguments, sim2real, tmp_path):
    original = tmp_path / "original"
    sim2real(*tiny_demo_arguments, "--out", original)
    copy = shutil.copytree(original, tmp_path / "copy")
    for name in ("encoder/last.ckpt", "encoder/best.ckpt", "policy/policy.ckpt"):
        flip_a_bit(copy / name)
    for name in ("encoder.onnx", "policy.onnx"):
        os.truncate(copy / name, 5000)
    shutil.copy(copy / "stand_in/unlabelled/000000.jpg", copy / "stand_in/unlabelled/more.jpg")
    printed = sim2real(*tiny_demo_arguments, "--out", copy)
    assert printed.count("its spare takes its place") == 2
    assert "photos was 2, now 3" in printed
    assert (copy / "encoder.onnx").read_bytes() == (original / "encoder.onnx").read_bytes()
    assert onnx.load(copy / "policy.onnx").graph == onnx.load(original / "policy.onnx").graph
    assert (copy / "encoder/last.1.ckpt").is_file()

    (original / "policy.onnx").rename(tmp_path / "first_export.onnx")
    sim2real(*tiny_demo_arguments, "--out", original)
    assert (original / "policy.onnx").read_bytes() == (tmp_path / "first_export.onnx").read_bytes()


def test_a_flipped_bit_in_a_checkpoint_is_never_loaded(tmp_path):
    path = tmp_path / "policy.ckpt"
    content = checkpoint_header("policy") | {"weights": torch.ones(10_000)}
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


def test_a_full_disk_is_named_and_loses_nothing(dataset, tiny_network, sim2real, mistake, tmp_path):
    out = tmp_path / "fit"
    fit = ["fit", f"--data.synthetic={dataset.folder}", "--data.real=null", "--data.batch_size=4"]
    fit += [tiny_network, f"--trainer.default_root_dir={out}", "--trainer.max_steps"]
    sim2real(*fit, 2)
    before = {path: path.read_bytes() for path in out.glob("*.ckpt")}
    export = ["export", out / "best.ckpt"]
    render = ["render", "--n", 40, "--workers", 1, "--set=scene.view.size=48", "--out", tmp_path / "data"]
    for command, name in (([*fit, 4], ".ckpt"), (export, "encoder.onnx"), (render, "shard-000000.tar")):
        with room_for(300_000):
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
                write_bytes(path, b"another job's")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "model.onnx": b"second",
        "model.1.onnx": b"first",
    }


def test_with_no_network_the_weights_are_named(dataset, tmp_path):
    with socket.socket() as closed:  # Bound, and not listening.
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        command = ["fit", f"--data.synthetic={dataset.folder}", "--data.real=null", "--data.batch_size=4"]
        impatient = "import os, time; time.sleep = lambda _: os._exit(9); from perception.cli import main; main()"
        ended = subprocess.run(
            [sys.executable, "-c", impatient, *command],
            env=os.environ | hub | {"NO_PROXY": "127.0.0.1"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert (ended.returncode, "Traceback" in ended.stderr) == (2, False)
    assert "weights come from huggingface.co" in ended.stderr
