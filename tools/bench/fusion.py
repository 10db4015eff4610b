"""Trains pixel policies that lift a cube with two cameras, and scores them with one blacked out. All is simulated.

One policy also reads the servos' loads. It resumes when stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from commands import sim2real
from lift import cube

from perception.evaluate.pixel_episodes import PixelTrials
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.configs import write_yaml
from perception.formats.files import read_json, write_json
from perception.formats.meshes import write_models
from perception.robot.sim.dynamics import Ranges

POLICIES = {"two_cameras": [], "loads": ["--set=workcell.sensors.loads=true"]}
_SECOND_CAMERA = {"position": [0.3, -0.27, 0.2]}


def success_percent(policy: StoredPolicy, count: int, ranges: Ranges, black_camera: int | None = None) -> float:
    """On the held-out simulated camera."""
    episodes = PixelTrials(policy, count, np.random.default_rng(0)).episodes
    episodes.randomizer = policy.randomizer(ranges)
    episodes.restart()
    episodes.outcomes = []
    while len(episodes.outcomes) < count:
        state = policy.opened.initial_state(episodes.environment.num_envs)
        for _ in range(policy.task.steps):
            frames = [0 * rgb if index == black_camera else rgb for index, rgb in enumerate(episodes.frames)]
            step = policy.opened.act_on_frames(
                frames, episodes.inputs["joints"], state, loads=episodes.inputs.get("loads")
            )
            state = step.next_state
            episodes.step(step.joint_targets)
    return 100 * sum(outcome.succeeded for outcome in episodes.outcomes[:count]) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", type=Path, help="so101_new_calib.xml")
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("runs/bench_fusion"))
    options = parser.parse_args()
    out = options.out
    dataset = out / "synthetic"

    write_yaml(out / "workcell.yaml", {"more_mounts": [_SECOND_CAMERA]})
    scene = [
        "--robot",
        options.robot,
        "--mesh",
        write_models(out / "cube", cube()),
        "--workcell",
        out / "workcell.yaml",
    ]
    sim2real("render", "--observation=pixels", "--task=lift", "--n=6000", "--workers=1", *scene, "--out", dataset)
    data = [f"--data.synthetic={dataset}", "--data.real=null", "--data.batch_size=8"]
    sim2real("fit", *data, "--trainer.max_steps=1200", f"--trainer.default_root_dir={out / 'encoder'}")

    rows = ["| Policy | Both cameras | First black | Second black | Heavy and slippery |", "|---|---|---|---|---|"]
    for name in options.policies:
        scores_file = out / name / "scores.json"
        if not scores_file.is_file():
            files = ["--encoder", out / "encoder/best.ckpt", "--dataset", dataset, "--out", out / name]
            sim2real("policy", "--observation=pixels", *files, "--set=videos=0", *POLICIES[name])
            sim2real("export", out / name / "policy.ckpt")
            policy = StoredPolicy(out / name / "policy.onnx")
            scores = [success_percent(policy, options.episodes, policy.ranges, camera) for camera in (None, 0, 1)]
            hard = replace(policy.ranges, part_mass=(4.0, 8.0), contact_friction=(0.3, 0.5))
            write_json(scores_file, {"percent": [*scores, success_percent(policy, options.episodes, hard)]})
        rows.append(f"| {name} | {' | '.join(f'{score:.0f}' for score in read_json(scores_file)['percent'])} |")
        print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
