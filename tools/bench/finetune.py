"""Fine-tunes a pose policy whose camera has been knocked, on demonstrations and on its own attempts. All is simulated.

The frames are the held-out simulated camera's. The dynamics are held out too: commands are later than in training.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from commands import sim2real

from perception.evaluate.record import open_writer
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.lerobot.writer import RecordedEpisode
from perception.geometry.poses import rigid, rotation_about_z
from perception.robot.envs.sensors import Sensors
from perception.robot.envs.workcell_renderer import WorkcellRenderer

_KNOCK = rigid(rotation_about_z(np.radians(2)), np.array([0.025, 0.01, 0.0]))  # In the base frame.
_ACTION_DELAY = (0.08, 0.12)
_EXPERT_NOISE = 0.15
_ENV_IDS = np.zeros(1, int)


def run_episodes(
    run: Path, count: int, seed: int, by_expert: bool = False, explore: float = 0.0
) -> list[RecordedEpisode]:
    """The policy keeps the calibration from before the knock. `explore` is as `deploy` takes it."""
    policy = StoredPolicy(run / "policy.onnx")
    controller = policy.controller(None)
    task = policy.task
    workcell = policy.workcell
    names = workcell.arm.joint_names
    rng = np.random.default_rng(seed)
    renderer = WorkcellRenderer(replace(workcell, mount_from_camera=_KNOCK @ workcell.mount_from_camera), None, rng)
    environment = policy.environment(1, rng)
    sensors = Sensors(environment, rng)
    randomizer = policy.randomizer(replace(policy.ranges, action_delay=_ACTION_DELAY))

    episodes = []
    for _ in range(count):
        base_from_part = workcell.place_part(rng)
        environment.reset(_ENV_IDS, base_from_part[None], randomizer.draw(1, len(names), rng)[0])
        sensors.reset(_ENV_IDS)
        controller.reset()
        scene = renderer.sample_scene(base_from_part, rng)
        offsets = explore * rng.normal(size=len(names)).clip(-2, 2)
        positions = []
        targets = []
        frames = []
        for step in range(task.steps):
            positions.append(sensors.joints()[0])
            if step % task.steps_per_frame == 0:
                rgb = renderer.render(scene, environment.base_from_part[0], environment.joints[0], rng).rgb
                if not by_expert:
                    controller.update_held_pose(controller.observe(rgb, dict(zip(names, positions[-1], strict=True))))
            frames.append(rgb)
            if by_expert:
                actions = environment.expert_actions(compensate_delay=True) + rng.normal(0, _EXPERT_NOISE, len(names))
                targets.append(environment.targets_for(actions.clip(-1, 1))[0])
            else:
                commanded = controller.act(dict(zip(names, positions[-1] + offsets, strict=True)))
                targets.append(np.array([commanded[name] for name in names]) - offsets)
            environment.step(targets[-1][None])
        episodes.append(
            RecordedEpisode(np.array(positions), np.array(targets), [frames], bool(environment.succeeded()[0]))
        )
    return episodes


def success_percent(episodes: list[RecordedEpisode]) -> float:
    return 100 * sum(bool(episode.succeeded) for episode in episodes) / len(episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run with a pose policy, such as the demo's")
    parser.add_argument("--episodes", type=int, default=50, help="on which each policy is scored")
    parser.add_argument("--out", type=Path, default=Path("runs/bench_finetune"), help="a new folder")
    options = parser.parse_args()
    run = options.run
    print(f"Before: {success_percent(run_episodes(run, options.episodes, seed=0)):.0f}%.", flush=True)
    recordings = {
        "bc": run_episodes(run, 20, seed=1, by_expert=True),
        "awr": run_episodes(run, 40, seed=2, explore=0.04),
    }
    for method, episodes in recordings.items():
        dataset = options.out / f"{method}_episodes"
        writer = open_writer(dataset, StoredPolicy(run / "policy.onnx"), {"simulated": True})
        for episode in episodes:
            writer.add(episode)
        sim2real("finetune", run, dataset, "--method", method, "--out", options.out / method)
        after = success_percent(run_episodes(options.out / method, options.episodes, seed=0))
        print(
            f"{method}, on {len(episodes)} episodes of which {success_percent(episodes):.0f}% succeeded: {after:.0f}%.",
            flush=True,
        )


if __name__ == "__main__":
    main()
