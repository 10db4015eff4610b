"""Compares the adaptation methods on the table photos, each as a short branch from one source-only checkpoint.

It does so from plain renders and from domain-randomized ones. With `--target held_out`, the held-out simulated camera
takes the photos' place, which is where settings are chosen. Runs are counted in steps, and it resumes when stopped.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr

from perception.encoder.visuomotor import VisuomotorEncoder
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import load_config, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.files import read_json, write_bytes, write_json
from perception.formats.image_folders import LABELS, read_labels
from perception.formats.images import read_image, write_image
from perception.machine import cores
from perception.render.config import RenderConfig
from perception.robot.config import WorkcellConfig
from perception.robot.envs.pixel_dataset import render_workcell_dataset
from perception.training.cli import run_command
from perception.training.selection import read_candidates

CONFIGS = Path(__file__).parents[2] / "configs"
BASELINE = "source_only"
_POSITION = ["part_x", "part_y", "part_z"]
_BARE = f"--config={CONFIGS / 'bare.yaml'}"
FLAGS_BY_METHOD = {
    "cyclegan": [_BARE, f"--config={CONFIGS / 'cyclegan.yaml'}", "--model.methods.start=0"],
    "dann": [_BARE, f"--config={CONFIGS / 'dann.yaml'}"],
    "mmd": [_BARE, f"--config={CONFIGS / 'mmd.yaml'}"],
    "coral": [_BARE, f"--config={CONFIGS / 'coral.yaml'}"],
    "contrastive": [_BARE, f"--config={CONFIGS / 'contrastive.yaml'}"],
    "backgrounds": ["--data.photos.pseudo_label_prob=0"],
    "default": ["--data.photos.pseudo_label_rounds=[0, 0.4, 0.7]"],
    BASELINE: [_BARE],  # The photos are scored, and never trained on.
}
_DEFAULT_METHODS = [BASELINE, "backgrounds", "dann", "mmd", "cyclegan", "default"]
_HELD_OUT_UNLABELLED = 24  # As many as there are real ones.
_HELD_OUT_TEST = 100


class Result(NamedTuple):
    method: str
    mean_cm: float
    median_cm: float
    label_free_score: float


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._unlabelled = options.table / "unlabelled"
        self._test = options.table / "test/000001"
        if options.target == "held_out":
            self._unlabelled = options.out / "held_out_camera/unlabelled"
            self._test = options.out / "held_out_camera/test"

    def prepare_held_out_target(self) -> None:
        """Writes frames of one simulated room as a user's photos would be."""
        folder = self._unlabelled.parent / "frames"
        self._render(folder, _HELD_OUT_UNLABELLED + _HELD_OUT_TEST, {"appearance": "held_out", "room_seed": 0}, seed=1)
        dataset = Dataset(folder)
        rows = [",".join(["file", *_POSITION])]
        for index in range(len(dataset)):
            frame = dataset[index]
            assert frame.workcell is not None
            name = f"{index:06d}.png"
            if index < _HELD_OUT_UNLABELLED:
                write_image(self._unlabelled / name, frame.rgb)
            elif frame.instances and frame.instances[0].visible.any():
                write_image(self._test / name, frame.rgb)
                rows.append(",".join([name, *(str(value) for value in frame.workcell.state[:3])]))
        write_bytes(self._test / LABELS, "\n".join(rows).encode())

    def prepare_source(self, source: str) -> None:
        """Renders the dataset, and trains the source-only checkpoint."""
        options = self._options
        folder = options.out / source
        self._render(folder / "synthetic", options.frames, {"appearance": source}, seed=0)
        data = {
            "synthetic": str(folder / "synthetic"),
            "batch_size": options.batch_size,
            "real_batch_size": options.batch_size // 2,
            "photos": {"pseudo_label_rounds": []},
        }
        write_yaml(folder / "fit.yaml", {"data": data, "model": {"network": {"max_stride": 8}}})
        self._fit(source, folder / "start", options.start_steps, ["--data.real=null"])

    def score(self, source: str, method: str, seed: int) -> Result:
        """Adapts with one method and tests the last weights, unless that is already done."""
        options = self._options
        folder = options.out / source / options.target / f"{method}_{seed}"
        result_file = folder / "test.json"
        if not result_file.is_file():
            flags = [
                *FLAGS_BY_METHOD[method],
                f"--data.real={self._unlabelled}",
                f"--model.start_from={options.out / source / 'start/last.ckpt'}",
                "--model.learning_rate=1e-3",
                "--model.head_learning_rate=3e-3",
                f"--data.seed={seed}",
                f"--seed_everything={seed}",
            ]
            if method == "cyclegan":
                flags.append(f"--model.methods.steps={options.translator_steps}")
            self._fit(source, folder, options.steps, flags)
            errors = position_errors_cm(folder / "last.ckpt", self._test)
            write_json(result_file, {"errors_cm": errors.tolist(), "score": read_candidates(folder)[-1]["score"]})
        stored = read_json(result_file)
        return Result(method, np.mean(stored["errors_cm"]), np.median(stored["errors_cm"]), stored["score"])

    def _render(self, out: Path, frames: int, pixels: dict[str, Any], seed: int) -> None:
        table = self._options.table
        settings = {
            "mesh": table / "models/obj_000001.ply",
            "camera": table / "camera.json",
            "seed": seed,
            "scene": {"pixels": pixels},
        }
        workcell = load_config(WorkcellConfig, table / "workcell.yaml")
        config = load_config(RenderConfig, None, flags=settings)
        render_workcell_dataset(config, frames, out, workcell, task=None, workers=self._options.jobs)

    def _fit(self, source: str, folder: Path, steps: int, flags: list[str]) -> None:
        trainer_flags = [f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={folder}"]
        run_command(["fit", f"--config={self._options.out / source / 'fit.yaml'}", *flags, *trainer_flags])


@torch.no_grad()
def position_errors_cm(checkpoint: Path, test: Path) -> np.ndarray:
    """Returns (N,) the distance from the estimated to the labelled position, in each test photo."""
    encoder = VisuomotorEncoder.rebuild(read_checkpoint(checkpoint, "encoder"))
    table = read_labels(test / LABELS)
    state = encoder.encode(torch.from_numpy(np.stack([read_image(path) for path in table.files]))).state.numpy()
    estimated = state[:, [encoder.state_names.index(name) for name in _POSITION]]
    labelled = table.values[:, [table.names.index(name) for name in _POSITION]]
    return 100 * np.linalg.norm(estimated - labelled, axis=1)


def report(source: str, results: list[Result]) -> None:
    print(f"\nFrom the {source} source\n")
    print("| Method | Mean error in each seed, cm | Mean | Median | Label-free score |")
    print("|---|---|---|---|---|")
    for method in dict.fromkeys(result.method for result in results):
        of_method = [result for result in results if result.method == method]
        by_seed = ", ".join(f"{result.mean_cm:.1f}" for result in of_method)
        mean, median, score = np.mean([result[1:] for result in of_method], axis=0)
        print(f"| {method} | {by_seed} | {mean:.1f} | {median:.1f} | {score:.2f} |")
    accuracies = [-result.mean_cm for result in results]
    correlation = spearmanr(accuracies, [result.label_free_score for result in results]).statistic
    print(f"\nRank correlation of the score with accuracy, over {len(results)} runs: {correlation:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the table photos' folder, as the benchmarks page describes")
    parser.add_argument("--target", choices=["real", "held_out"], default="real")
    parser.add_argument("--sources", nargs="+", choices=["plain", "randomized"], default=["plain", "randomized"])
    parser.add_argument("--methods", nargs="+", choices=FLAGS_BY_METHOD, default=_DEFAULT_METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=4000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--start-steps", type=int, default=600)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--translator-steps", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=cores(), help="runs at a time, each on one core")
    parser.add_argument("--out", type=Path, default=Path("runs/table_methods"))
    options = parser.parse_args()

    benchmark = Benchmark(options)
    if options.target == "held_out":
        benchmark.prepare_held_out_target()
    for source in options.sources:
        benchmark.prepare_source(source)
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for source in options.sources:
            futures = [
                pool.submit(benchmark.score, source, method, seed)
                for seed in range(options.seeds)
                for method in options.methods
            ]
            report(source, [future.result() for future in futures])


if __name__ == "__main__":
    main()
