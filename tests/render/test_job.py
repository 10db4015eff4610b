"""Sharded jobs: the format of the shards, resuming, and the ways of spreading the work."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest

from perception.errors import UserError
from perception.formats.dataset import Dataset, is_dataset, read_manifest
from perception.formats.images import read_image, write_image
from perception.geometry.drawing import GREEN
from perception.render.job import render_dataset
from perception.scene.config import BinRanges

RENDER_SCRIPT = Path(__file__).parents[2] / "generators/render.py"
LONG_JOB_FRAMES = 400
LOOPBACK_ADDRESSES = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def stored_bytes(folder):
    paths = [*folder.glob("*.tar"), folder / "manifest.json"]
    return {path.name: path.read_bytes() for path in paths}


def modification_times(folder, names):
    return {name: (folder / name).stat().st_mtime_ns for name in names}


def wait_for_first_shard(process, out):
    while process.poll() is None:
        if is_dataset(out) and read_manifest(out).shards:
            return
        time.sleep(0.005)


@pytest.fixture(scope="module")
def long_job_bytes(tiny_config, tmp_path_factory):
    """What one worker stores, undisturbed, for a job that is long enough to interrupt."""
    folder = tmp_path_factory.mktemp("long_job")
    render_dataset(tiny_config, LONG_JOB_FRAMES, folder, workers=1)
    return stored_bytes(folder)


def test_shards_are_bop_webdataset_in_millimetres(dataset):
    with tarfile.open(dataset.folder / "shard-000001.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    suffixes = ["rgb.jpg", "depth.png", "camera.json", "gt.json", "gt_info.json", "mask.json", "mask_visib.json"]
    assert list(files)[:7] == [f"000001_000000.{suffix}" for suffix in suffixes]

    (instance,) = dataset[16].instances  # The first frame of that shard.
    (pose,) = json.loads(files["000001_000000.gt.json"])
    (info,) = json.loads(files["000001_000000.gt_info.json"])
    assert pose["cam_t_m2c"] == pytest.approx(instance.camera_from_part[:3, 3] * 1000)
    x, y, width, height = info["bbox_visib"]
    assert instance.visible[y : y + height, x : x + width].sum() == info["px_count_visib"] == instance.visible.sum()


def test_shards_are_the_bytes_that_tarfile_writes(dataset):
    rewritten = io.BytesIO()
    with (
        tarfile.open(dataset.shard_path(0)) as shard,
        tarfile.open(fileobj=rewritten, mode="w", format=tarfile.USTAR_FORMAT) as archive,
    ):
        for member in shard:
            default_header = tarfile.TarInfo(member.name)
            default_header.size = member.size
            archive.addfile(default_header, shard.extractfile(member))
    assert rewritten.getvalue() == dataset.shard_path(0).read_bytes()


def test_a_dataset_grows_never_shrinks_and_is_repaired(dataset, tiny_config, tmp_path):
    for frames in (20, 40, 10):
        render_dataset(tiny_config, frames, tmp_path, workers=1)
    assert stored_bytes(tmp_path) == stored_bytes(dataset.folder)

    (tmp_path / "shard-000001.tar").write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"shard-000001\.tar is missing or damaged"):
        Dataset(tmp_path)[20]
    render_dataset(tiny_config, 40, tmp_path, workers=1)
    assert stored_bytes(tmp_path) == stored_bytes(dataset.folder)


def test_other_settings_and_other_files_are_left_alone(dataset, dataset_copy, tiny_config):
    with pytest.raises(UserError, match="seed was 0, now 1"):
        render_dataset(replace(tiny_config, seed=1), 40, dataset_copy)
    assert stored_bytes(dataset_copy) == stored_bytes(dataset.folder)
    with pytest.raises(UserError, match="holds other files"):
        render_dataset(tiny_config, 40, dataset_copy.parent)


def test_the_manifest_keeps_the_released_spelling_of_keys(dataset):
    config = json.loads((dataset.folder / "manifest.json").read_text())["config"]
    assert config["looks"] == 1
    assert config["scene"]["view"]["look_share"] == 0.7


def test_a_key_that_a_released_dataset_lacks_counts_as_its_default(dataset_copy, tiny_config):
    manifest_path = dataset_copy / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["config"]["scene"]["bin"]
    manifest_path.write_text(json.dumps(manifest))

    render_dataset(tiny_config, 40, dataset_copy)
    with_piles = replace(tiny_config, scene=replace(tiny_config.scene, bin=BinRanges(prob=1)))
    with pytest.raises(UserError, match=r"bin\.prob was 0"):
        render_dataset(with_piles, 40, dataset_copy)


def test_a_url_takes_the_same_bytes_and_resumes(dataset, tiny_config, mistake, tmp_path, capsys):
    filesystem = fsspec.filesystem("memory")
    parent_url = f"memory://{tmp_path.name}"
    url = f"{parent_url}/data"
    render_dataset(tiny_config, 32, url, workers=1)
    filesystem.pipe_file(f"{url}/shard-000001.tar", b"cut short")
    render_dataset(tiny_config, 40, url, workers=1)
    assert "16 are kept" in capsys.readouterr().err

    download = tmp_path / "download"
    filesystem.get(url, str(download), recursive=True)
    assert stored_bytes(download) == stored_bytes(dataset.folder)
    assert Dataset(download).mesh.part.diameter == dataset.mesh.part.diameter
    assert "holds other files" in mistake("render", "--n", 1, "--out", parent_url)
    assert "nowhere://a cannot be used" in mistake("render", "--n", 1, "--out", "nowhere://a")


def test_the_preview_shows_labels_beside_photos(sim2real, tiny_config_file, tmp_path):
    photo_colour = [9, 8, 250]
    write_image(tmp_path / "real/a.png", np.full((30, 40, 3), photo_colour, np.uint8))
    sheet_path = tmp_path / "preview.png"
    sim2real("preview", "--n", 6, "-c", tiny_config_file, "--real", tmp_path / "real", "--out", sheet_path)
    tile_pitch = 194
    renders, photos = np.hsplit(read_image(sheet_path), [6 * tile_pitch])
    assert (renders == GREEN).all(axis=-1).sum() > 200
    assert photos[90, 90].tolist() == photo_colour


@pytest.mark.e2e
def test_a_killed_job_resumes_to_the_same_bytes_as_one_worker_gives(
    long_job_bytes, tiny_config, tiny_config_file, tmp_path
):
    out = tmp_path / "killed"
    command = [sys.executable, RENDER_SCRIPT, f"--n={LONG_JOB_FRAMES}", "--workers=2", "-c", tiny_config_file]
    command += ["--out", out]
    with subprocess.Popen(command) as job:
        wait_for_first_shard(job, out)
        job.kill()
    finished_shards = list(read_manifest(out).shards)
    assert 0 < len(finished_shards) < LONG_JOB_FRAMES / tiny_config.shard_size
    times_before = modification_times(out, finished_shards)

    subprocess.run(command, check=True)
    assert stored_bytes(out) == long_job_bytes
    assert modification_times(out, finished_shards) == times_before


@pytest.mark.e2e
def test_ray_gives_the_same_bytes_on_loopback_though_a_worker_is_killed(
    long_job_bytes, tiny_config_file, listening, tmp_path
):
    out = tmp_path / "ray"
    command = [sys.executable, RENDER_SCRIPT, f"--n={LONG_JOB_FRAMES}", "--ray=local", "-c", tiny_config_file]
    with subprocess.Popen([*command, "--out", out], stderr=subprocess.PIPE, text=True) as job:
        wait_for_first_shard(job, out)
        descendants = psutil.Process(job.pid).children(recursive=True)
        command_lines = {process: " ".join(process.cmdline()) for process in descendants}
        addresses = listening(job.pid)
        actors = [process for process, line in command_lines.items() if line.startswith("ray::_RenderActor")]
        actors[0].kill()
        _, messages = job.communicate()

    assert job.returncode == 0, messages
    assert "Another takes its place" in messages
    assert stored_bytes(out) == long_job_bytes
    assert addresses
    assert addresses <= LOOPBACK_ADDRESSES
    assert not any("dashboard/dashboard.py" in line for line in command_lines.values())


def test_the_preview_shows_crops_of_the_photos_at_the_scale_of_the_frames(run, sim2real, tiny_config_file, tmp_path):
    photos = shutil.copytree(run / "stand_in/unlabelled", tmp_path / "real")
    shutil.copy(run / "stand_in/camera.json", photos)
    out = tmp_path / "preview.png"
    sim2real(
        "preview", "--n=6", "-c", tiny_config_file, "--real", photos, "--encoder", run / "encoder.onnx", "--out", out
    )

    tiles = np.split(read_image(out).astype(int), 9, axis=1)
    for tile in tiles[6:]:
        is_orange = (tile[..., 0] > 1.3 * tile[..., 1]) & (tile[..., 1] > 1.3 * tile[..., 2])
        assert is_orange[48:144, 48:144].mean() > 0.1  # The housing of the built-in part.
