"""Compares the adaptation methods on real crops, each for equal steps from one source-only checkpoint.

It does so from plain renders and from domain-randomized ones. Runs are counted in steps, and it resumes when stopped.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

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
from perception.training.selection import read_candidates

CONFIGS = Path(__file__).parents[2] / "configs"
METHODS = ["cyclegan", "self_training", "dann", "mmd", "coral", "contrastive", "pgd", "patches"]  # The slowest first.
BASELINE = "source_only"
OBJECT_IDS = {"cam": 4, "cat": 6, "duck": 9}
_RANDOM_ROTATION_ERROR_DEG = 126.5  # The mean error of a random rotation, which a crop with no estimate gets.

# The crops are centred on an upright part, seen from 0.9 m.
_VIEW = {"size": 64, "crop_prob": 1, "crop_span": [0.75, 1.0], "distance": [4, 8], "roll_deg": [-40, 40]}
_UPRIGHT = {"upright": 1, "resting": 0, "any": 0, "tilt_deg": [0, 0]}
_RANDOMIZED_SCENE = {"view": _VIEW, "part": _UPRIGHT}
_PLAIN_SCENE = {
    "view": _VIEW,
    "part": _UPRIGHT | {"tint": [1, 1]},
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
_NO_PHOTOMETRIC_AUGMENTATION = {
    "blur_prob": 0,
    "jpeg_prob": 0,
    "noise": 0,
    "part_gain": 1,
    "exposure": 1,
    "white_balance": 1,
    "gamma": 1,
    "saturation": 1,
}


class Result(NamedTuple):
    method: str
    rotation_deg: float
    """The mean rotation error on the test crops."""
    label_free_score: float


def rotation_error_deg(checkpoint: Path, test: Path) -> float:
    scores = score_scene(open_pose_estimator(checkpoint), test, min_confidence=0)
    detected_fraction = scores["found"] / scores["targets"]
    detected_error = scores["mean_rotation_deg"] or 0
    return detected_fraction * detected_error + (1 - detected_fraction) * _RANDOM_ROTATION_ERROR_DEG


class SourceDomain:
    """The "plain" or the "randomized" renders, with the trainings that start from them."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name = name
        self._options = options
        self.out = options.out / options.object / name
        self._crops = options.data / "crops" / options.object

    def prepare(self) -> None:
        """Renders the dataset, and trains the source-only checkpoint."""
        is_plain = self.name == "plain"
        dataset = self.out / "synthetic"
        render_settings = {
            "mesh": self._options.data / f"models/obj_{OBJECT_IDS[self._options.object]:06d}.ply",
            "appearances": 1 if is_plain else 2,
            "scene": _PLAIN_SCENE if is_plain else _RANDOMIZED_SCENE,
        }
        render_dataset(load_config(RenderConfig, None, flags=render_settings), self._options.frames, dataset)
        data = {
            "synthetic": str(dataset),
            "real": str(self._crops / "unlabelled"),
            "camera": str(self._crops / "camera.json"),
            "real_batch_size": 12,
            "augment": _NO_PHOTOMETRIC_AUGMENTATION if is_plain else {},
            "photos": {"pseudo_label_rounds": []},
        }
        write_yaml(self.out / "fit.yaml", {"data": data})
        self.fit(self.out / "start", self._options.start_steps, ["--data.real=null"])

    def score(self, method: str, seed: int) -> Result:
        """Adapts with one method and tests the result, unless that is already done."""
        folder = self.out / f"{method}_{seed}"
        result_file = folder / "test.json"
        if not result_file.is_file():
            self._adapt(folder, method, seed)
            error = rotation_error_deg(folder / "last.ckpt", self._crops / "test")
            write_json(result_file, {"rotation_deg": error, "label_free": read_candidates(folder)[-1]["score"]})
        stored = read_json(result_file)
        return Result(method, stored["rotation_deg"], stored["label_free"])

    def _adapt(self, folder: Path, method: str, seed: int) -> None:
        # bare.yaml alone is the baseline: the photos are scored, and never trained on.
        flags = [f"--config={CONFIGS / 'bare.yaml'}"]
        if method != BASELINE:
            flags.append(f"--config={CONFIGS / method}.yaml")
        flags += [
            f"--model.start_from={self.out / 'start/last.ckpt'}",
            "--model.learning_rate=1e-3",
            "--model.head_learning_rate=3e-3",
            f"--data.seed={seed}",
            f"--seed_everything={seed}",
        ]
        if method == "self_training":
            flags.append("--data.photos.pseudo_label_rounds=[0, 0.5]")
        if method == "cyclegan":
            flags += ["--model.methods.start=0", f"--model.methods.translator={self.out / 'translator.ckpt'}"]
        self.fit(folder, self._options.steps, flags)

    def fit(self, folder: Path, steps: int, flags: list[str]) -> None:
        trainer_flags = [f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={folder}"]
        run_command(["fit", f"--config={self.out / 'fit.yaml'}", *flags, *trainer_flags])


def score_all(source: SourceDomain, methods: list[str], num_seeds: int, pool: Executor) -> list[Result]:
    results = []
    # The first seed runs before the others, since it trains the translator that they all use.
    for seeds in (range(1), range(1, num_seeds)):
        futures = [pool.submit(source.score, method, seed) for method in methods for seed in seeds]
        results += [future.result() for future in futures]
    return results


def report(source_name: str, results: list[Result]) -> None:
    print(f"\nFrom the {source_name} source\n")
    print("| Method | Mean rotation error, degrees | Change | Label-free score |")
    print("|---|---|---|---|")
    baseline_error = np.mean([result.rotation_deg for result in results if result.method == BASELINE])
    for method in dict.fromkeys(result.method for result in results):
        errors = np.array([result.rotation_deg for result in results if result.method == method])
        score = np.mean([result.label_free_score for result in results if result.method == method])
        mean_and_range = f"{errors.mean():.1f} ({errors.min():.1f} to {errors.max():.1f})"
        print(f"| {method} | {mean_and_range} | {errors.mean() / baseline_error - 1:+.0%} | {score:.2f} |")
    accuracies = [-result.rotation_deg for result in results]
    correlation = spearmanr(accuracies, [result.label_free_score for result in results]).statistic
    print(f"\nRank correlation of the score with accuracy, over {len(results)} runs: {correlation:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with models/ and crops/, as the benchmarks page describes")
    parser.add_argument("--object", choices=OBJECT_IDS, default="cam")
    parser.add_argument("--sources", nargs="+", choices=["plain", "randomized"], default=["plain", "randomized"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=6000)
    parser.add_argument("--start-steps", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", type=Path, default=Path("runs/crops"))
    options = parser.parse_args()

    sources = [SourceDomain(name, options) for name in options.sources]
    for source in sources:
        source.prepare()
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")  # A core for each run.
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        for source in sources:
            report(source.name, score_all(source, [*options.methods, BASELINE], options.seeds, pool))


if __name__ == "__main__":
    main()
