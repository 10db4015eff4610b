"""`evaluate`, when it is given a policy."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from perception.cli import options as shared
from perception.errors import require

if TYPE_CHECKING:
    from perception.robot.sim.physics import Backend, PhysicsFactory

_MAX_SWEEP_EPISODES = 50


def add_policy_options(parser: ArgumentParser) -> None:
    parser.add_argument("--encoder", type=Path, help="for a policy (default: beside it, or where it was trained)")
    parser.add_argument("--episodes", type=int, default=100, help="for a policy (default: %(default)s)")
    parser.add_argument("--seed", type=shared.at_least(0), default=0, help="for a policy's episodes")
    parser.add_argument(
        "--simulator", choices=["mujoco", "pybullet"], default="mujoco", help="for a policy (default: %(default)s)"
    )
    parser.add_argument("--robot", type=Path, metavar="URDF", help="for PyBullet (default: made from the policy's arm)")
    parser.add_argument("--runtime", action="store_true", help="also score a policy through the tracker and the limits")
    sweep = parser.add_mutually_exclusive_group()
    sweep.add_argument("--no-sweep", action="store_true", help="for a pose policy: leave out the sweep of the dynamics")
    sweep.add_argument("--sweep", action="store_true", help="for a pixel policy: add a short sweep of the dynamics")


def require_no_simulation_options(options: Namespace) -> None:
    require(
        options.simulator == "mujoco" and not options.robot and not options.runtime,
        "--simulator, --robot and --runtime are for a policy that is scored on its task. Leave them out.",
    )


def evaluate_policy(options: Namespace) -> None:
    from perception.runtime.control.onnx_policy import open_policy

    policy = open_policy(options.model)
    task = policy.metadata["task"]
    require(
        not (policy.reads_pixels and options.encoder), f"{options.model} has its encoder inside. Leave --encoder out."
    )
    if options.target == task:
        _evaluate_in_simulation(options, policy.reads_pixels)
    else:
        require(
            Path(options.target).is_dir(),
            f"{options.model} is a policy for {task}, not {options.target}. Give {task}, or a "
            f"{'folder with labels.csv' if policy.reads_pixels else 'BOP scene'}.",
        )
        require_no_simulation_options(options)
        _evaluate_on_photos(options, policy.reads_pixels)


def _physics(options: Namespace) -> "Backend | PhysicsFactory":
    if options.simulator == "mujoco":
        require(not options.robot, "--robot is for PyBullet. Add --simulator pybullet, or leave it out.")
        return "batch"
    from perception.robot.sim.bullet.physics import BulletPhysics

    return partial(BulletPhysics, urdf=options.robot)


def _evaluate_in_simulation(options: Namespace, reads_pixels: bool) -> None:
    from perception.evaluate.episodes import score_policy
    from perception.evaluate.pixel_episodes import score_pixel_policy
    from perception.evaluate.runtime_episodes import score_through_runtime
    from perception.evaluate.stored_policy import StoredPolicy
    from perception.evaluate.sweep import MAX_PIXEL_SWEEP_EPISODES, sweep_policy
    from perception.report.text import describe_policy

    physics = _physics(options)
    pictures = options.overlay
    video = pictures / "episodes.mp4" if pictures else None
    if reads_pixels:
        score = partial(score_pixel_policy, options.model, options.episodes, options.seed)
    else:
        score = partial(score_policy, options.model, options.encoder, options.episodes, options.seed)
    scores = score(pictures, video=video, physics=physics)

    is_mujoco = options.simulator == "mujoco"
    if not is_mujoco:
        in_mujoco = score()
        scores["simulator"] = "PyBullet"
        scores["in_mujoco"] = {
            "success_percent": in_mujoco["success_percent"],
            "interval_95": in_mujoco["interval_95"],
            "median_distance_m": in_mujoco["median_distance_m"],
        }
    if options.runtime:
        policy = StoredPolicy(options.model, physics)
        scores["runtime"] = score_through_runtime(policy, options.encoder, options.episodes, options.seed)
    if options.sweep or (is_mujoco and not reads_pixels and not options.no_sweep):
        plot = pictures / "sweep.png" if pictures else None
        episodes = min(options.episodes, MAX_PIXEL_SWEEP_EPISODES if reads_pixels else _MAX_SWEEP_EPISODES)
        scores["sweep"] = sweep_policy(options.model, episodes, options.seed, plot)
    shared.report(options, describe_policy(scores), scores)


def _evaluate_on_photos(options: Namespace, reads_pixels: bool) -> None:
    from perception.report.text import describe_pixel_replay, describe_replay

    scene = Path(options.target)
    if reads_pixels:
        from perception.evaluate.pixel_replay import replay_pixel_policy

        pixel_scores = replay_pixel_policy(options.model, scene, options.seed, options.overlay)
        shared.report(options, describe_pixel_replay(pixel_scores), pixel_scores)
    else:
        from perception.evaluate.replay import replay_policy

        scores = replay_policy(options.model, options.encoder, scene, options.object_id, options.seed)
        shared.report(options, describe_replay(scores), scores)
