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
from perception.formats.configs import to_stored, write_yaml
from perception.formats.dataset import Dataset, is_dataset, read_manifest
from perception.formats.images import read_image, write_image
from perception.render.job import render_dataset
from perception.scene.config import BinRanges


def contents(folder):
    return {path.name: path.read_bytes() for path in [*folder.glob("*.tar"), folder / "manifest.json"]}


def test_shards_are_bop_webdataset_in_millimetres(dataset):
    with tarfile.open(dataset.folder / "shard-000001.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    suffixes = ["rgb.jpg", "depth.png", "camera.json", "gt.json", "gt_info.json", "mask.json", "mask_visib.json"]
    assert list(files)[:7] == [f"000001_000000.{suffix}" for suffix in suffixes]
    (instance,) = dataset[16].instances
    (pose,), (info,) = (json.loads(files[f"000001_000000.{name}.json"]) for name in ("gt", "gt_info"))
    assert pose["cam_t_m2c"] == pytest.approx(instance.camera_from_part[:3, 3] * 1000)
    x, y, width, height = info["bbox_visib"]
    assert instance.visible[y : y + height, x : x + width].sum() == info["px_count_visib"] == instance.visible.sum()


def test_a_killed_job_resumes_to_the_same_bytes_as_one_worker_gives(tiny_config, tmp_path):
    render_dataset(tiny_config, 400, tmp_path / "whole", workers=1)
    write_yaml(tmp_path / "c.yaml", to_stored(tiny_config))
    out, script = tmp_path / "killed", Path(__file__).parents[2] / "generators/render.py"
    command = [sys.executable, script, "--n", "400", "--workers", "2", "-c", tmp_path / "c.yaml", "--out", out]
    with subprocess.Popen(command) as job:
        while job.poll() is None and not (is_dataset(out) and read_manifest(out).shards):
            time.sleep(0.005)
        job.kill()
    kept = {name: (out / name).stat().st_mtime_ns for name in read_manifest(out).shards}
    assert 0 < len(kept) < 25
    subprocess.run(command, check=True)
    assert contents(out) == contents(tmp_path / "whole")
    assert kept == {name: (out / name).stat().st_mtime_ns for name in kept}


def test_a_dataset_grows_never_shrinks_and_heals(dataset, tiny_config, tmp_path):
    for frames in (20, 40, 10):
        render_dataset(tiny_config, frames, tmp_path, workers=1)
    assert contents(tmp_path) == contents(dataset.folder)
    (tmp_path / "shard-000001.tar").write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"shard-000001\.tar is missing or damaged"):
        Dataset(tmp_path)[20]
    render_dataset(tiny_config, 40, tmp_path, workers=1)
    assert contents(tmp_path) == contents(dataset.folder)


def test_other_settings_and_other_files_are_left_alone(dataset, tiny_config, tmp_path):
    copy = shutil.copytree(dataset.folder, tmp_path / "copy")
    with pytest.raises(UserError, match="seed was 0, now 1"):
        render_dataset(replace(tiny_config, seed=1), 40, copy)
    assert contents(copy) == contents(dataset.folder)
    with pytest.raises(UserError, match="holds other files"):
        render_dataset(tiny_config, 40, tmp_path)


def test_the_preview_shows_labels_beside_photos(sim2real, tiny_config, tmp_path):
    write_yaml(tmp_path / "c.yaml", to_stored(tiny_config))
    write_image(tmp_path / "real/a.png", np.full((30, 40, 3), (9, 8, 250), np.uint8))
    sim2real("preview", "--n", 6, "-c", tmp_path / "c.yaml", "--real", tmp_path / "real", "--out", tmp_path / "p.png")
    renders, photos = np.hsplit(read_image(tmp_path / "p.png"), [6 * 194])
    assert (renders == (60, 255, 90)).all(axis=-1).sum() > 200
    assert photos[90, 90].tolist() == [9, 8, 250]


def test_a_key_that_a_released_dataset_lacks_counts_as_its_default(dataset, tiny_config, tmp_path):
    copy = shutil.copytree(dataset.folder, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    del manifest["config"]["scene"]["bin"]
    (copy / "manifest.json").write_text(json.dumps(manifest))
    render_dataset(tiny_config, 40, copy)
    with pytest.raises(UserError, match=r"bin\.share was 0"):
        render_dataset(replace(tiny_config, scene=replace(tiny_config.scene, bin=BinRanges(prob=1))), 40, copy)


def test_a_url_takes_the_same_bytes_and_resumes(dataset, tiny_config, mistake, tmp_path, capsys):
    url, system = f"memory://{tmp_path.name}/data", fsspec.filesystem("memory")
    render_dataset(tiny_config, 32, url, workers=1)
    system.pipe_file(f"{url}/shard-000001.tar", b"cut short")
    render_dataset(tiny_config, 40, url, workers=1)
    assert "16 are kept" in capsys.readouterr().err
    system.get(url, str(tmp_path / "copy"), recursive=True)
    assert contents(tmp_path / "copy") == contents(dataset.folder)
    assert Dataset(tmp_path / "copy").mesh.part.diameter == dataset.mesh.part.diameter
    assert "holds other files" in mistake("render", "--n", 1, "--out", f"memory://{tmp_path.name}")
    assert "nowhere://a cannot be used" in mistake("render", "--n", 1, "--out", "nowhere://a")


def test_ray_gives_the_same_bytes_on_loopback_though_a_worker_is_killed(tiny_config, listening, tmp_path):
    render_dataset(tiny_config, 400, tmp_path / "whole", workers=1)
    write_yaml(tmp_path / "c.yaml", to_stored(tiny_config))
    out = tmp_path / "ray"
    command = [sys.executable, "-m", "perception", "render", "--n=400", "--ray=local", "-c", tmp_path / "c.yaml"]
    with subprocess.Popen([*command, "--out", out], stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None and not (is_dataset(out) and read_manifest(out).shards):
            time.sleep(0.005)
        family = {child: " ".join(child.cmdline()) for child in psutil.Process(job.pid).children(recursive=True)}
        addresses = listening(job.pid)
        next(child for child, line in family.items() if line.startswith("ray::_Actor")).kill()
        said = job.communicate()[1]
    assert job.returncode == 0, said
    assert "Another takes its place" in said
    assert contents(out) == contents(tmp_path / "whole")
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any("dashboard/dashboard.py" in line for line in family.values())


def test_shards_are_the_bytes_that_tarfile_writes(dataset):
    path, again = dataset.shard_path(0), io.BytesIO()
    with tarfile.open(path) as ours, tarfile.open(fileobj=again, mode="w", format=tarfile.USTAR_FORMAT) as theirs:
        for member in ours:
            fresh = tarfile.TarInfo(member.name)
            fresh.size = member.size
            theirs.addfile(fresh, ours.extractfile(member))
    assert again.getvalue() == path.read_bytes()
