"""Trains a policy from pixels, and scores its ONNX file on the held-out simulated camera. It resumes when stopped.

A reach uses the built-in arm and part. A lift uses a 3 cm cube. No frame of the held-out camera is trained on.
"""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lift import cube

from perception.cli import main as sim2real
from perception.formats.configs import build, read_yaml
from perception.formats.files import read_json, write_json
from perception.formats.meshes import write_models
from perception.policy.config import PolicyConfig
from perception.training.cli import run_command as lightning

STAGES = ("render", "fit", "policy", "export", "score")
_DEFAULT_COUNTS = {
    "reach": {"frames": 4000, "steps": 800},
    "lift": {"frames": 6000, "steps": 1200},
    "place": {"frames": 6000, "steps": 1200},
}


def cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


@contextmanager
def timed(path: Path) -> Iterator[None]:
    """Adds the block's wall and CPU seconds to those in `path`, so that a stage that is resumed counts in full."""
    record = read_json(path) if path.is_file() else {"wall": 0.0, "cpu": 0.0, "done": False}
    wall_start = time.monotonic()
    cpu_start = cpu_seconds()
    try:
        yield
        record["done"] = True
    finally:
        record["wall"] += time.monotonic() - wall_start
        record["cpu"] += cpu_seconds() - cpu_start
        write_json(path, record)


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._out = options.out or Path(f"runs/bench_pixel_{options.task}")
        self._dataset = self._out / "synthetic"
        self._encoder = self._out / "encoder"
        self._policy = self._out / options.name

    def timing_file(self, stage: str) -> Path:
        """Policies of several names share one dataset and one encoder."""
        return (self._out if stage in ("render", "fit") else self._policy) / f"{stage}_seconds.json"

    def render(self) -> None:
        options = self._options
        flags = [f"--task={options.task}", f"--n={options.frames}", f"--out={self._dataset}", "--workers=1"]
        if options.robot:
            flags.append(f"--robot={options.robot}")
        if options.task != "reach":
            flags.append(f"--mesh={write_models(self._out / 'cube', cube())}")
        sim2real(["render", "--observation=pixels", *flags])

    def fit(self) -> None:
        data = [
            f"--data.synthetic={self._dataset}",
            "--data.real=null",
            f"--data.batch_size={self._options.batch_size}",
        ]
        trainer = [f"--trainer.max_steps={self._options.steps}", f"--trainer.default_root_dir={self._encoder}"]
        lightning(["fit", *data, *trainer])

    def policy(self) -> None:
        files = [f"--encoder={self._encoder / 'best.ckpt'}", f"--dataset={self._dataset}", f"--out={self._policy}"]
        overrides = [f"--set={override}" for override in self._options.set]
        sim2real(["policy", "--observation=pixels", *files, *overrides])

    def export(self) -> None:
        sim2real(["export", str(self._policy / "policy.ckpt")])

    def score(self) -> None:
        options = self._options
        flags = [f"--episodes={options.episodes}", f"--seed={options.score_seed}", "--no-sweep"]
        outputs = [f"--json={self._policy / 'scores.json'}", f"--overlay={self._policy / 'episodes'}"]
        sim2real(["evaluate", str(self._policy / "policy.onnx"), options.task, *flags, *outputs])

    def report(self) -> None:
        options = self._options
        config = build(PolicyConfig, read_yaml(self._policy / "policy.yaml"), "policy.yaml")
        unrendered_steps = config.ppo.num_envs * config.ppo.num_steps_per_env
        unrendered_steps *= config.distil.iterations + config.pixels.imitation_iterations + config.iterations
        counts = {
            "render": f"{options.frames:,} frames",
            "fit": f"{options.steps:,} steps of {options.batch_size}",
            "policy": f"{config.rendered_frames:,} rendered frames, and {unrendered_steps:,} steps without",
            "export": "",
            "score": f"{options.episodes} episodes, and as many with other episodes' frames",
        }
        print("\n| Stage | Count | CPU seconds | Wall seconds |\n|---|---|---|---|")
        for stage in STAGES:
            record = read_json(self.timing_file(stage))
            print(f"| {stage} | {counts[stage]} | {record['cpu']:.0f} | {record['wall']:.0f} |")
        scores = read_json(self._policy / "scores.json")
        print(f"\nSuccess: {scores['success_percent']:.1f}%")
        print(f"With other episodes' frames: {scores['with_other_episodes_frames']['success_percent']:.1f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=_DEFAULT_COUNTS)
    parser.add_argument("--robot", type=Path, help="its MJCF or URDF file (default: the built-in arm)")
    parser.add_argument("--out", type=Path, help="(default: runs/bench_pixel_TASK)")
    parser.add_argument("--name", default="policy", help="the policy's folder in --out, to compare several")
    parser.add_argument("--frames", type=int, help="in the encoder's dataset (default: by the task)")
    parser.add_argument("--steps", type=int, help="of the encoder's training (default: by the task)")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--score-seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of the policy's config")
    parser.add_argument("--until", choices=STAGES, default="score", help="the last stage to run")
    parser.set_defaults(**_DEFAULT_COUNTS[parser.parse_args().task])
    options = parser.parse_args()

    benchmark = Benchmark(options)
    for stage in STAGES[: STAGES.index(options.until) + 1]:
        timing_file = benchmark.timing_file(stage)
        if timing_file.is_file() and read_json(timing_file)["done"]:
            continue
        with timed(timing_file):
            getattr(benchmark, stage)()
    if options.until == "score":
        benchmark.report()


if __name__ == "__main__":
    main()
