"""Trains configs/bin_picking.yaml, and scores it on other piles through a simulated stereo camera. It resumes.

That camera's depth noise is not that of training. No figure here is from real images.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.cli import main as sim2real
from perception.formats.bop import Frame, write_depth, write_scene
from perception.formats.cameras import write_camera
from perception.formats.configs import load_config
from perception.formats.dataset import Dataset
from perception.geometry.camera import Camera
from perception.render.config import RenderConfig
from perception.render.held_out_camera import stereo_depth
from perception.render.job import render_dataset

_CONFIGS = Path(__file__).resolve().parents[2] / "configs"
_CAMERA = Camera(640, 480, 610.0, 609.0, 323.0, 236.0)
_FROM_ABOVE = [
    "scene.view={distance: [5, 7], elevation_deg: [65, 90], detection_shift: 0.1}",
    "scene={bin: {views: 1}, part: {absent_prob: 0}}",
]
_KEYS = ("foreground_iou", "mask_iou", "add_recall", "targets", "found", "reported")


def stereo_frames(config: RenderConfig, count: int, folder: Path) -> Iterator[Frame]:
    render_dataset(config, count, folder)
    dataset = Dataset(folder)
    rng = np.random.default_rng(config.seed)
    for index in range(count):
        frame = dataset[index]
        yield replace(frame, depth=stereo_depth(frame, rng))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--frames", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--piles", type=int, default=20, help="to adapt to, and as many others to score on")
    parser.add_argument("--control", action="store_true", help="also train without DANN")
    parser.add_argument("--out", type=Path, default=Path("runs/bin_picking_bench"))
    options = parser.parse_args()
    out = options.out
    piles = _CONFIGS / "piles.yaml"
    camera = out / "camera.json"
    write_camera(camera, _CAMERA)
    render_dataset(load_config(RenderConfig, piles, flags={"mesh": options.mesh}), options.frames, out / "synthetic")
    frames = load_config(RenderConfig, piles, _FROM_ABOVE, {"mesh": options.mesh, "camera": camera, "shard_size": 5})
    for number, frame in enumerate(stereo_frames(replace(frames, seed=1), options.piles, out / "unlabelled_clean")):
        write_depth(out / f"unlabelled/{number:06d}.png", frame.depth)
    write_scene(
        out / "test/000000",
        stereo_frames(replace(frames, seed=3), options.piles, out / "test_clean"),
        Dataset(out / "synthetic").parts,
        with_depth=True,
    )
    runs = {"DANN": ["-c", _CONFIGS / "bin_picking.yaml", "--data.real", out / "unlabelled", "--data.camera", camera]}
    if options.control:
        runs["Source-only"] = ["--data.inputs=depth", "--data.real=null"]
    rows = [["", *_KEYS]]
    for name, settings in runs.items():
        run = out / f"{name.lower()}_{options.steps}"
        training = ["--data.synthetic", out / "synthetic", "--trainer.max_steps", options.steps]
        scoring = [out / "test", "--json", run / "test.json", "--overlay", run / "drawn"]
        for command in (
            ["fit", *settings, *training, "--trainer.default_root_dir", run],
            ["export", run / "best.ckpt"],
            ["evaluate", run / "encoder.onnx", *scoring],
        ):
            sim2real(list(map(str, command)))
        scores = json.loads((run / "test.json").read_text())
        rows.append([name, *(f"{scores[key]:.3g}" for key in _KEYS)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
