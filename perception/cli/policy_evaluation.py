"""`evaluate`, when it is given a policy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from perception.cli import options as shared
from perception.errors import require

_MAX_SWEEP_EPISODES = 50


def add_policy_options(parser: ArgumentParser) -> None:
    parser.add_argument("--encoder", type=Path, help="for a policy (default: beside it, or where it was trained)")
    parser.add_argument("--episodes", type=int, default=100, help="for a policy (default: %(default)s)")
    parser.add_argument("--seed", type=shared.at_least(0), default=0, help="for a policy's episodes")
    parser.add_argument("--no-sweep", action="store_true", help="for a policy: leave out the sweep of the dynamics")


def evaluate_policy(options: Namespace) -> None:
    from perception.runtime.control.onnx_policy import open_policy

    task = open_policy(options.model).metadata["task"]
    if options.target == task:
        _evaluate_policy_in_simulation(options)
    else:
        _evaluate_policy_on_photos(options, task)


def _evaluate_policy_in_simulation(options: Namespace) -> None:
    from perception.evaluate.episodes import score_policy
    from perception.evaluate.sweep import sweep_policy
    from perception.report.text import describe_policy

    pictures = options.overlay
    video = pictures / "episodes.mp4" if pictures else None
    scores = score_policy(options.model, options.encoder, options.episodes, options.seed, pictures, video=video)
    if not options.no_sweep:
        plot = pictures / "sweep.png" if pictures else None
        episodes = min(options.episodes, _MAX_SWEEP_EPISODES)
        scores["sweep"] = sweep_policy(options.model, episodes, options.seed, plot)
    shared.report(options, describe_policy(scores), scores)


def _evaluate_policy_on_photos(options: Namespace, task: str) -> None:
    scene = Path(options.target)
    require(
        scene.is_dir(), f"{options.model} is a policy for {task}, not {options.target}. Give {task}, or a BOP scene."
    )
    from perception.evaluate.replay import replay_policy
    from perception.report.text import describe_replay

    scores = replay_policy(options.model, options.encoder, scene, options.object_id, options.seed)
    shared.report(options, describe_replay(scores), scores)
