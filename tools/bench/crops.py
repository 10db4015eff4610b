"""Compares the label-free methods on real crops, each for equal steps from one source-only checkpoint.

It does so from a plain source and from a randomized one. Runs are counted in steps, and it resumes when stopped.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from perception.evaluate.features import open_pose_estimator
from perception.evaluate.scene import score_scene
from perception.formats.configs import load_config, write_yaml
from perception.formats.files import read_json, write_json
from perception.machine import cores
from perception.render.config import RenderConfig
from perception.render.job import render_dataset
from perception.training.cli import run_command
from perception.training.selection import CHOICE

CONFIGS = Path(__file__).parents[2] / "configs"
METHODS = ["cyclegan", "self_training", "dann", "mmd", "coral", "contrastive", "pgd", "patches"]  # The slowest first.
OBJECTS = {"cam": 4, "cat": 6, "duck": 9}
_GUESS_DEG = 126.5  # The mean error of a random rotation, which a crop with no estimate gets.
# The crops are centred on an upright part, seen from 0.9 m.
_FRAMING = {
    "view": {"size": 64, "crop_prob": 1, "crop_span": [0.75, 1.0], "distance": [4, 8], "roll_deg": [-40, 40]},
    "part": {"upright": 1, "resting": 0, "any": 0, "tilt_deg": [0, 0]},
}
_PLAIN = {
    "view": _FRAMING["view"],
    "part": _FRAMING["part"] | {"tint": [1, 1]},
    "clutter": {"distractors": [0, 0], "occlusion_prob": 0},
    "lights": {
        "count": [1, 1],
        "intensity": [0.6, 0.6],
        "ambient": [0.5, 0.5],
        "elevation_deg": [90, 90],
        "tint": [1, 1],
        "shadow_prob": 0,
    },
    "materials": {"background_texture_prob": 0, "saturation": [0, 0], "brightness": [0.5, 0.5], "specular": [0, 0]},
}
_NO_AUGMENTATION = dict.fromkeys(["blur_prob", "jpeg_prob", "noise"], 0) | dict.fromkeys(
    ["part_gain", "exposure", "white_balance", "gamma", "saturation"], 1
)


class Source:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self._options, self._out = name, options, options.out / options.object / name
        self._crops = options.data / "crops" / options.object

    def _fit(self, folder: Path, steps: int, *arguments: object) -> None:
        flags = [f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={folder}"]
        run_command(["fit", "-c", str(self._out / "fit.yaml"), *map(str, arguments), *flags])

    def prepare(self) -> None:
        to_stored, options, dataset = self.name == "plain", self._options, self._out / "synthetic"
        mesh = options.data / f"models/obj_{OBJECTS[options.object]:06d}.ply"
        settings = {"mesh": mesh, "looks": 1 if to_stored else 2, "scene": _PLAIN if to_stored else _FRAMING}
        render_dataset(load_config(RenderConfig, None, flags=settings), options.frames, dataset)
        data = {
            "synthetic": str(dataset),
            "real": str(self._crops / "unlabelled"),
            "camera": str(self._crops / "camera.json"),
            "real_batch_size": 12,
            "augment": _NO_AUGMENTATION if to_stored else {},
            "photos": {"pseudo_label_rounds": []},
        }
        write_yaml(self._out / "fit.yaml", {"data": data})
        self._fit(self._out / "start", options.start_steps, "--data.real=null")

    def _adapt(self, folder: Path, method: str, seed: int) -> None:
        # bare.yaml alone is the control: the photos are scored, and never trained on.
        arguments: list[object] = ["-c", CONFIGS / "bare.yaml"]
        arguments += ["-c", CONFIGS / f"{method}.yaml"] * (method != "source_only")
        arguments += [f"--model.start_from={self._out / 'start/last.ckpt'}"]
        arguments += ["--model.learning_rate=1e-3", "--model.head_learning_rate=3e-3"]
        arguments += [f"--data.seed={seed}", f"--seed_everything={seed}"]
        if method == "self_training":
            arguments += ["--data.photos.pseudo_label_rounds=[0, 0.5]"]
        if method == "cyclegan":
            arguments += ["--model.methods.start=0", f"--model.methods.translator={self._out / 'translator.ckpt'}"]
        self._fit(folder, self._options.steps, *arguments)

    def score(self, method: str, seed: int) -> dict[str, Any]:
        folder = self._out / f"{method}_{seed}"
        if not (folder / "test.json").is_file():
            self._adapt(folder, method, seed)
            scores = score_scene(open_pose_estimator(folder / "last.ckpt"), self._crops / "test", min_confidence=0)
            found = scores["found"] / scores["targets"]
            error = found * (scores["mean_rotation_deg"] or 0) + (1 - found) * _GUESS_DEG
            label_free = read_json(folder / CHOICE)["candidates"][-1]["score"]
            write_json(folder / "test.json", {"rotation_deg": error, "label_free": label_free})
        return read_json(folder / "test.json")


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
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=6000)
    parser.add_argument("--start-steps", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", type=Path, default=Path("runs/crops"))
    options = parser.parse_args()
    sources = [Source(name, options) for name in options.sources]
    for source in sources:
        source.prepare()
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")  # A core for each run.
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        for source in sources:
            results: dict[tuple[str, int], dict[str, Any]] = {}
            for seeds in ([0], range(1, options.seeds)):  # The first trains the translator, which the others share.
                runs = [(method, seed) for method in (*options.methods, "source_only") for seed in seeds]
                futures = {run: pool.submit(source.score, *run) for run in runs}
                results |= {run: future.result() for run, future in futures.items()}
            report(source.name, results)


if __name__ == "__main__":
    main()
