"""Trains one policy in four ways, and scores each ONNX file on dynamics outside the usual ranges."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.sweep import Trials
from perception.export.checkpoint import export_checkpoint
from perception.formats.configs import merged
from perception.formats.migrations import EARLIER_ACTION_DELAYS, EARLIER_SIMULATION
from perception.policy.config import make_policy_config
from perception.policy.train import train_policy
from perception.robot.sim.dynamics import NOMINAL, Ranges

_VARIANTS = {  # The randomization's mode, and the actor's memory.
    "Nominal": ("none", "none"),
    "Fixed ranges": ("fixed", "none"),
    "Adaptive": ("adaptive", "none"),
    "Adaptive, with history": ("adaptive", "history"),
}
_HELD_OUT: dict[str, Any] = {"action_delay": (0.08, 0.16), "strength": (0.45, 0.7), "joint_friction": (2.5, 4.0)}
_USUAL = Ranges(action_delay=EARLIER_ACTION_DELAYS[-1])  # The default range would overlap the held-out one.
_TESTS = {"Nominal": NOMINAL, "Usual ranges": _USUAL}
_TESTS |= {name: replace(_USUAL, **{name: bounds}) for name, bounds in _HELD_OUT.items()}
_TESTS["All three"] = replace(_USUAL, **_HELD_OUT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run, for its encoder and dataset")
    parser.add_argument("--robot", type=Path)
    parser.add_argument("--task", default="lift")
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--num-envs", "--arms", type=int, default=128)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/bench_dynamics"))
    options = parser.parse_args()
    common = {
        "encoder": options.run / "encoder.onnx",
        "dataset": options.run / "synthetic",
        "iterations": options.iterations,
        "task": {"name": options.task},
        "workcell": {"robot": options.robot},
        "ppo": {"num_envs": options.num_envs},
    }
    rows = [f"| Trained on | {' | '.join(_TESTS)} |", "|---" * (1 + len(_TESTS)) + "|"]
    for title, (mode, memory) in _VARIANTS.items():
        out = options.out / f"{mode}_{memory}"
        values = common | {"out": out, "randomization": {"mode": mode}, "memory": memory}
        result = train_policy(make_policy_config(merged(EARLIER_SIMULATION, values), title))
        export_checkpoint(result.checkpoint, out / "policy.onnx")
        trials = Trials(StoredPolicy(out / "policy.onnx"), options.episodes, np.random.default_rng(0))
        scores = [f"{trials.score(ranges)['success_percent']:.0f}" for ranges in _TESTS.values()]
        rows.append(f"| {title} | {' | '.join(scores)} |")
        print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
