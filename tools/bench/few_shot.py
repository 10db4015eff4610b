"""Compares ways to use a few labelled real crops, each for equal steps from one checkpoint of plain renders.

A seed decides which of the labelled crops are used, and the training. It resumes when stopped.
"""

import argparse
from pathlib import Path

import numpy as np
from crops import CONFIGS, SourceDomain, rotation_error_deg

from perception.formats.bop import find_scene
from perception.formats.files import copy_folder, read_json, write_json

_REAL_ONLY = "--data.photos.labelled_prob=[1, 1]"
# Each has the checkpoint that it starts from, and its flags.
METHODS = {
    "fine-tuning": ("start", [_REAL_ONLY]),
    "annealed mixing": ("start", []),
    "MAML": ("maml", [_REAL_ONLY]),
    "MAML's appearances alone": ("appearances", [_REAL_ONLY]),
    "progressive": ("start", [f"--config={CONFIGS / 'progressive.yaml'}"]),
}
_SHOTS = (5, 20)


def write_subset(scene: Path, count: int, seed: int, out: Path) -> Path:
    """A copy of a BOP scene in which only `count` images have labels."""
    copy_folder(scene, out)
    labels = read_json(scene / "scene_gt.json")
    chosen = np.random.default_rng(seed).permutation(list(labels))[:count]
    write_json(out / "scene_gt.json", {key: targets if key in chosen else [] for key, targets in labels.items()})
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with models/ and crops/, as the benchmarks page describes")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=6000)
    parser.add_argument("--start-steps", type=int, default=1000)
    parser.add_argument("--meta-steps", type=int, default=300)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/crops"))
    options = parser.parse_args(namespace=argparse.Namespace(object="cam"))
    crops = options.data / "crops/cam"
    source = SourceDomain("plain", options)
    source.prepare()

    def train_and_score(name: str, start: str, steps: int, flags: list[str]) -> float:
        folder = source.out / name
        if not (folder / "test.json").is_file():
            rates = ["--model.learning_rate=1e-3", "--model.head_learning_rate=3e-3"]
            start_flags = [f"--model.start_from={source.out / start / 'last.ckpt'}", "--data.real=null"]
            source.fit(folder, steps, [*flags, *rates, *start_flags])
            write_json(folder / "test.json", {"rotation_deg": rotation_error_deg(folder / "last.ckpt", crops / "test")})
        return read_json(folder / "test.json")["rotation_deg"]

    maml = [f"--config={CONFIGS / 'maml.yaml'}"]
    without_labels = {
        "start": rotation_error_deg(source.out / "start/last.ckpt", crops / "test"),
        "maml": train_and_score("maml", "start", options.meta_steps, maml),
        "appearances": train_and_score(
            "appearances", "start", options.meta_steps, [*maml, "--model.methods.inner_steps=0"]
        ),
    }
    rows = ["| Method | No labels | 5 labels | 20 labels |", "|---|---|---|---|"]
    for index, (method, (start, flags)) in enumerate(METHODS.items()):
        cells = [method, f"{without_labels[start]:.1f}"]
        for shots in _SHOTS:
            errors = []
            for seed in range(options.seeds):
                scene = write_subset(find_scene(crops / "labelled"), shots, seed, source.out / f"labels_{shots}_{seed}")
                run_flags = [*flags, f"--data.labelled={scene}", f"--data.seed={seed}", f"--seed_everything={seed}"]
                errors.append(train_and_score(f"few_{index}_{shots}_{seed}", start, options.steps, run_flags))
            cells.append(f"{np.mean(errors):.1f} ({min(errors):.1f} to {max(errors):.1f})")
        rows.append(f"| {' | '.join(cells)} |")
        print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
