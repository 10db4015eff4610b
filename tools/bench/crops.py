"""Compares the label-free methods on real crops, each for equal steps from one source-only checkpoint.

It does so from a plain source and from a randomized one. Runs are counted in steps, and it resumes when stopped.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr

from perception.adapt.photos import load_photos, split_photos
from perception.adapt.score import photo_scores
from perception.evaluate.features import open_locator
from perception.evaluate.scene import score_scene
from perception.formats.cameras import read_camera
from perception.formats.configs import write_yaml
from perception.formats.files import write_json
from perception.machine import cores

CONFIGS = Path(__file__).parents[2] / "configs"
METHODS = [
    "source_only",
    "dann",
    "mmd",
    "cyclegan",
    "coral",
    "contrastive",
    "pgd",
    "patches",
    "self_training",
    "photos",
]
OBJECTS = {"cam": 4, "cat": 6, "duck": 9}
_GUESS_DEG = 126.5  # The mean error of a random rotation, which a crop with no estimate gets.
_PHOTOS = 600
# The crops are centred on an upright part, seen from 0.9 m.
_FRAMING = {
    "view": {"size": 64, "look_share": 1, "look_span": [0.75, 1.0], "distance": [4, 8], "roll_deg": [-40, 40]},
    "part": {"upright": 1, "resting": 0, "any": 0, "tilt_deg": [0, 0]},
}
_PLAIN = {
    "view": _FRAMING["view"],
    "part": _FRAMING["part"] | {"tint": [1, 1]},
    "clutter": {"distractors": [0, 0], "occluded_share": 0},
    "lights": {
        "count": [1, 1],
        "intensity": [0.6, 0.6],
        "ambient": [0.5, 0.5],
        "elevation_deg": [90, 90],
        "tint": [1, 1],
        "shadow_share": 0,
    },
    "materials": {"background_textured_share": 0, "saturation": [0, 0], "brightness": [0.5, 0.5], "specular": [0, 0]},
}
_NO_AUGMENTATION = dict.fromkeys(["blur_share", "jpeg_share", "noise"], 0) | dict.fromkeys(
    ["part_gain", "exposure", "white_balance", "gamma", "saturation"], 1
)


def sim2real(*arguments: object, threads: int = cores()) -> None:
    command = [sys.executable, "-m", "perception", *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": str(threads)}, stdout=sys.stderr)


class Source:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self._options, self._out = name, options, options.out / options.object / name
        self._crops = options.data / "crops" / options.object

    def _fit(self, folder: Path, steps: int, *arguments: object, threads: int) -> None:
        flags = [f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={folder}"]
        sim2real("fit", "-c", self._out / "fit.yaml", *arguments, *flags, threads=threads)

    def prepare(self) -> None:
        plain, options, dataset = self.name == "plain", self._options, self._out / "synthetic"
        write_yaml(self._out / "render.yaml", {"looks": 1 if plain else 2, "scene": _PLAIN if plain else _FRAMING})
        mesh = options.data / f"models/obj_{OBJECTS[options.object]:06d}.ply"
        sim2real("render", "-c", self._out / "render.yaml", "--mesh", mesh, "--n", options.frames, "--out", dataset)
        data = {
            "synthetic": str(dataset),
            "real": str(self._crops / "unlabelled"),
            "camera": str(self._crops / "camera.json"),
            "real_batch_size": 12,
            "augment": _NO_AUGMENTATION if plain else {},
            "photos": {"most": _PHOTOS, "surveys": []},
        }
        write_yaml(self._out / "fit.yaml", {"data": data})
        self._fit(self._out / "start", options.start_steps, "--data.real=null", threads=cores())

    def adapt(self, method: str, seed: int) -> None:
        folder = self._out / f"{method}_{seed}"
        arguments = [] if method == "photos" else ["-c", CONFIGS / "bare.yaml"]
        arguments += ["-c", CONFIGS / f"{method}.yaml", f"--model.start_from={self._out / 'start/last.ckpt'}"]
        arguments += ["--model.learning_rate=1e-3", "--model.head_learning_rate=3e-3"]
        arguments += [f"--data.seed={seed}", f"--seed_everything={seed}"]
        if method == "pgd":
            arguments += ["--data.real=null"]
        if method in ("self_training", "photos"):
            arguments += ["--data.photos.surveys=[0, 0.5]"]
        if method == "cyclegan":
            arguments += ["--model.methods.start=0", f"--model.methods.translator={self._out / 'translator.ckpt'}"]
        self._fit(folder, self._options.steps, *arguments, threads=1)

    def score(self, method: str, seed: int) -> dict[str, Any]:
        folder = self._out / f"{method}_{seed}"
        if not (folder / "test.json").is_file():
            self.adapt(method, seed)
            locator = open_locator(folder / "last.ckpt")
            photos = load_photos(self._crops / "unlabelled", read_camera(self._crops / "camera.json"), _PHOTOS)
            label_free = float(photo_scores(locator, split_photos(photos)[1]).mean())
            scores = score_scene(locator, self._crops / "test", min_confidence=0)
            found = scores["found"] / scores["targets"]
            error = found * (scores["mean_rotation_deg"] or 0) + (1 - found) * _GUESS_DEG
            write_json(folder / "test.json", {"rotation_deg": error, "label_free": label_free})
        return json.loads((folder / "test.json").read_text())


def report(name: str, results: dict[tuple[str, int], dict[str, Any]]) -> None:
    print(f"\nFrom the {name} source\n\n| Method | Mean rotation error, degrees | Change | Label-free score |")
    print("|---|---|---|---|")
    control = np.mean([it["rotation_deg"] for (method, _), it in results.items() if method == "source_only"])
    for method in dict.fromkeys(method for method, _ in results):
        errors, scores = np.array(
            [[it["rotation_deg"], it["label_free"]] for key, it in results.items() if key[0] == method]
        ).T
        spread = f"{errors.mean():.1f} ({errors.min():.1f} to {errors.max():.1f})"
        print(f"| {method} | {spread} | {errors.mean() / control - 1:+.0%} | {scores.mean():.2f} |")
    correlation = spearmanr([[-it["rotation_deg"], it["label_free"]] for it in results.values()]).statistic
    print(f"\nRank correlation of the score with accuracy, over {len(results)} runs: {correlation:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with models/ and crops/, as docs/benchmarks.md describes")
    parser.add_argument("--object", choices=OBJECTS, default="cam")
    parser.add_argument("--sources", nargs="+", choices=["plain", "randomized"], default=["plain", "randomized"])
    parser.add_argument("--methods", nargs="+", choices=METHODS[1:], default=METHODS[1:])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=6000)
    parser.add_argument("--start-steps", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/crops"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for source in (Source(name, options) for name in options.sources):
        source.prepare()
        results: dict[tuple[str, int], dict[str, Any]] = {}
        for seed in range(options.seeds):  # A seed at a time, so that the translator is trained once.
            runs = [(method, seed) for method in ("source_only", *options.methods)]
            with ThreadPoolExecutor(cores()) as pool:
                results |= dict(zip(runs, pool.map(source.score, *zip(*runs, strict=True)), strict=True))
        report(source.name, results)


if __name__ == "__main__":
    main()
