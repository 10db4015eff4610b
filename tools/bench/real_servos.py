"""Trains an SO-101 lift on measured servos and on its file's own, and scores both on real servos' gains and delays."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import track
from perception.evaluate.episode_camera import EpisodeCamera
from perception.evaluate.rollout import RolloutRunner
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.sweep import Trials
from perception.export.checkpoint import export_checkpoint
from perception.formats.configs import merged
from perception.formats.migrations import EARLIER_SIMULATION
from perception.policy.config import make_policy_config
from perception.policy.train import train_policy
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.servo_presets import SERVO_PRESETS
from perception.robot.sim.dynamics import Ranges

_VARIANTS: dict[str, Any] = {"measured": {}, "file": EARLIER_SIMULATION}
_TRUE_GAINS = (9, 18, 35)  # N m/rad.
_TRUE_RANGES = replace(Ranges(), kp=(1, 1), action_delay=(0.06, 0.12))


def with_true_servos(path: Path, gain: float) -> StoredPolicy:
    """The policy, in a simulation whose servos are the 7.4 V STS3215 at this gain, whatever it was trained on."""
    policy = StoredPolicy(path)
    for key, value in (SERVO_PRESETS["sts3215_7v4"] | {"kp": gain}).items():
        policy.workcell.arm.servos[key][:] = value
    policy.ranges = _TRUE_RANGES
    return policy


def success_with_noise_model(policy: StoredPolicy, episodes: int, seed: int) -> float:
    return Trials(policy, episodes, np.random.default_rng(seed)).score(policy.ranges)["success_percent"]


def success_with_rendered_frames(policy: StoredPolicy, episodes: int, seed: int) -> float:
    rng = np.random.default_rng(seed)
    renderer = WorkcellRenderer(policy.workcell, None, rng)
    runner = RolloutRunner(policy, policy.controller(None), rng)
    successes = 0
    for index in track(range(episodes), "Running episodes", episodes):
        base_from_part = policy.workcell.place_part(rng)
        camera = EpisodeCamera(renderer, runner, base_from_part, [seed, index])
        successes += runner.run(base_from_part, camera.observe).succeeded
    return 100 * successes / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of lift.py, for its encoder and dataset")
    parser.add_argument("robot", type=Path, help="the SO-101's MJCF file")
    parser.add_argument("--servos", nargs="+", choices=_VARIANTS, default=list(_VARIANTS), help="to train on")
    parser.add_argument("--noise-model", action="store_true", help="score without rendering, which is quicker")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/bench_real_servos"))
    options = parser.parse_args()
    common = {
        "encoder": options.run / "encoder.onnx",
        "dataset": options.run / "synthetic",
        "task": {"name": "lift"},
        "workcell": {"robot": options.robot},
    }
    score = success_with_noise_model if options.noise_model else success_with_rendered_frames

    rows = [f"| Servos | {' | '.join(map(str, _TRUE_GAINS))} |", "|---" * (1 + len(_TRUE_GAINS)) + "|"]
    for name in options.servos:
        out = options.out / name
        result = train_policy(make_policy_config(merged(common, _VARIANTS[name]) | {"out": out}, name))
        export_checkpoint(result.checkpoint, out / "policy.onnx")
        scores = [score(with_true_servos(out / "policy.onnx", gain), options.episodes, gain) for gain in _TRUE_GAINS]
        rows.append(f"| {name} | {' | '.join(f'{percent:g}' for percent in scores)} |")
        print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
