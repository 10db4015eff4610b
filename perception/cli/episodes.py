"""record and finetune, which write and learn from LeRobot datasets."""

from argparse import Namespace
from pathlib import Path

from perception.cli import options as shared
from perception.errors import UserError, require

_NOTABLE_LOSS = 10  # Points of success.


def _record(options: Namespace) -> None:
    from perception.deploy.job import policy_file
    from perception.evaluate.record import record_episodes

    record_episodes(
        policy_file(options.run), options.episodes, options.out, options.expert, options.width, options.seed
    )
    print(f"The simulated episodes are in {options.out}.")


def _checkpoint_file(run: Path) -> Path:
    path = next((path for path in (run, run / "policy.ckpt", run / "policy/policy.ckpt") if path.is_file()), None)
    if path is None or path.suffix != ".ckpt":
        raise UserError(f"There is no policy.ckpt at {run}. Give a run's folder, or that file.")
    return path


def _finetune(options: Namespace) -> None:
    require(0 <= options.simulation_weight < 1, "--simulation-weight must be at least 0, and under 1.")
    path = _checkpoint_file(options.run)
    out = options.out
    require(
        not (out / "policy.ckpt").exists() and not (out / "policy.onnx").exists(),
        f"{out} holds a policy. Choose another --out.",
    )
    from perception.export.checkpoint import export_checkpoint
    from perception.formats.calibrations import read_calibration
    from perception.formats.files import locked, sha256, write_bytes
    from perception.policy.checkpoint import read_policy_checkpoint, write_policy_checkpoint
    from perception.policy.finetune import FineTuning, fine_tune
    from perception.rig.folder import Rig

    checkpoint = read_policy_checkpoint(path)
    encoder = None
    if "pixels" not in checkpoint:
        places = (
            path.with_name("encoder.onnx"),
            path.parent.parent / "encoder.onnx",
            Path(checkpoint["config"]["encoder"]),
        )
        encoder = next(
            (file for file in places if file.is_file() and sha256(file) == checkpoint["encoder_sha256"]), None
        )
        require(encoder, f"The encoder.onnx that {path} was trained with is missing. Copy it beside that file.")
    calibration = read_calibration(Rig(options.rig).calibration_file) if options.rig else None
    settings = FineTuning(
        options.method,
        options.updates,
        options.simulation_weight,
        options.cameras,
        shared.arm_choice(options),
        options.seed,
    )
    with locked(out):
        result = fine_tune(checkpoint, options.dataset, settings, encoder, calibration)
        if encoder:
            write_bytes(out / "encoder.onnx", encoder.read_bytes())
        write_policy_checkpoint(out / "policy.ckpt", result.checkpoint)
        export_checkpoint(out / "policy.ckpt", out / "policy.onnx")

    error_before, error_after = result.action_errors
    success_before, success_after = result.simulated_success
    lines = [
        f"On {result.steps:,} steps of {result.episodes} episodes, "
        f"the actions' error went from {error_before:.2f} to {error_after:.2f}.",
        f"In the unchanged simulation, success went from {success_before:.0f}% to {success_after:.0f}%.",
    ]
    if success_after < success_before - _NOTABLE_LOSS:
        lines.append("That is expected if the real workcell differs. If it does not, raise --simulation-weight.")
    lines.append(f"Only the robot can show whether it is better: sim2real deploy {out} ...")
    figures = {name: value for name, value in result._asdict().items() if name != "checkpoint"}
    shared.report(options, lines, figures)


def _add_record(commands: shared.Subcommands) -> None:
    record = shared.add_command(commands, "record", "Write simulated episodes as a LeRobot dataset, or resume", _record)
    record.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a policy.onnx")
    record.add_argument("--episodes", type=shared.at_least(1), default=50, help="(default: %(default)s)")
    record.add_argument("--expert", action="store_true", help="the task's scripted expert acts, in place of the policy")
    record.add_argument("--width", type=shared.at_least(32), help="of the frames (default: as the policy reads them)")
    record.add_argument("--out", type=Path, default=Path("datasets/episodes"), help="(default: %(default)s)")
    record.add_argument("--seed", type=shared.at_least(0), default=0)


def _add_finetune(commands: shared.Subcommands) -> None:
    parser = shared.add_command(commands, "finetune", "Fine-tune a policy on a LeRobot dataset", _finetune)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a policy.ckpt")
    parser.add_argument("dataset", type=Path, metavar="DATASET", help="demonstrations, or what `deploy --record` wrote")
    parser.add_argument(
        "--method",
        choices=["bc", "awr"],
        default="bc",
        help="behaviour cloning (default), or advantage-weighted regression",
    )
    parser.add_argument("--rig", type=Path, metavar="DIR", help="the calibration that the policy is deployed with")
    parser.add_argument("--cameras", nargs="+", default=[], metavar="NAME", help="the dataset's, in the policy's order")
    parser.add_argument("--updates", type=shared.at_least(1), default=1000, help="(default: %(default)s)")
    parser.add_argument(
        "--simulation-weight", type=float, default=0.1, metavar="W", help="against forgetting (default: %(default)s)"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/finetuned"), help="(default: %(default)s)")
    parser.add_argument("--seed", type=shared.at_least(0), default=0)
    shared.add_arm_choice(parser)
    shared.add_json(parser)


def add_commands(commands: shared.Subcommands) -> None:
    _add_record(commands)
    _add_finetune(commands)
