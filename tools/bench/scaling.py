"""Gives commands ten times the triangles, photos or frames, and compares their time and memory."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import trimesh

from perception.formats.images import list_images

_USUAL = {"triangles": 100_000, "photos": 300, "frames": 1000}


def cost(*arguments: object) -> np.ndarray:
    """Seconds of CPU, and the peak of memory in MB."""
    job = subprocess.Popen([sys.executable, "-m", "perception", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000])


def scanned_mesh(triangles: int, path: Path) -> Path:
    """A lumpy, coloured ring, with its triangles as even as a scanner's."""
    side = round((triangles / 2) ** 0.5)
    mesh = trimesh.creation.torus(0.04, 0.02, side, side)
    x, y, z = mesh.vertices.T / 0.06
    mesh.vertices *= (1 + 0.2 * np.sin(3 * x + 1) * np.cos(2 * y + z))[:, None]
    mesh.visual.vertex_colors = (128 + 100 * np.sin(80 * mesh.vertices)).astype(np.uint8)
    mesh.export(path)
    return path


def fit(dataset: Path, out: Path, *flags: str) -> np.ndarray:
    brief = ["--trainer.max_steps=5", "--data.photos.pseudo_label_rounds=[]", f"--trainer.default_root_dir={out}"]
    return cost("fit", f"--data.synthetic={dataset}", *brief, *flags)


def measure(kind: str, count: int, folder: Path, photos: Path, camera: Path) -> dict[str, np.ndarray]:
    data = folder / "data"
    run = folder / "fit"
    render = ["render", "--workers", 1, "--out", data, "--n"]
    if kind == "frames":
        return {
            "render": cost(*render, count),
            "fit": fit(data, run, "--data.real=null"),
            "convert": cost("convert", data, "--to", "coco", "--out", folder / "coco"),
        }
    if kind == "triangles":
        return {
            "render": cost(*render, 200, "--mesh", scanned_mesh(count, folder / "part.ply")),
            "fit": fit(data, run, "--data.real=null"),
            "export": cost("export", run / "best.ckpt"),
            "predict": cost("predict", run / "encoder.onnx", list_images(photos)[0], "--camera", camera),
        }
    paths = list_images(photos)
    many = folder / "photos"
    many.mkdir()
    for number in range(count):
        (many / f"{number:06d}{paths[0].suffix}").symlink_to(paths[number % len(paths)].resolve())
    cost(*render, 64)
    costs = {"fit": fit(data, run, f"--data.real={many}", f"--data.camera={camera}")}
    return costs | {"gap": cost("gap", data, many, "--features", run / "best.ckpt")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("camera", type=Path)
    parser.add_argument("--of", nargs="+", choices=list(_USUAL), default=list(_USUAL))
    options = parser.parse_args()
    print("| From | Command | CPU seconds | Ratio | Peak MB |\n|---|---|---|---|---|")
    for kind in options.camera_for:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            usual = measure(kind, _USUAL[kind], Path(first), options.photos, options.camera)
            large = measure(kind, 10 * _USUAL[kind], Path(second), options.photos, options.camera)
        for name, (seconds, megabytes) in usual.items():
            large_seconds, large_megabytes = large[name]
            times = f"{seconds:.0f} to {large_seconds:.0f} | {large_seconds / seconds:.1f}"
            memory = f"{megabytes:.0f} to {large_megabytes:.0f}"
            print(f"| {_USUAL[kind]:,} {kind} | `{name}` | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
