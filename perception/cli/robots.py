"""identify and policy."""

import math
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from perception.cli import options as shared
from perception.errors import require

if TYPE_CHECKING:
    from perception.robot.sysid.job import IdentificationResult


def _write_signals(options: Namespace) -> None:
    import numpy as np

    from perception.robot.sysid.signals import write_signals

    paths = write_signals(options.signals, options.robot, np.random.default_rng(options.seed))
    print(f"Wrote {', '.join(map(str, paths))}. Play them on the robot, and log its positions beside them.")


def _bench_load(options: Namespace) -> tuple[float, float] | None:
    """The test bench's mass in kilograms and its lever in metres, or None for no load."""
    require((options.load_kg is None) == (options.load_m is None), "Give both --load-kg and --load-m, or neither.")
    for flag, value in (("--load-kg", options.load_kg), ("--load-m", options.load_m)):
        require(value is None or 0 <= value < math.inf, f"{flag} is {value}. It must be 0 or more.")
    if options.load_kg and options.load_m:
        return options.load_kg, options.load_m
    return None


def _fit(options: Namespace) -> "IdentificationResult":
    from perception.formats.lerobot.dataset import is_lerobot_dataset
    from perception.formats.lerobot.joints import ArmChoice

    load = _bench_load(options)
    choice = shared.arm_choice(options)
    if not is_lerobot_dataset(options.logs):
        require(
            choice == ArmChoice(), f"{options.logs} is no LeRobot dataset. Leave out --arm, --units and --calibration."
        )
        from perception.robot.sysid.job import identify

        return identify(options.logs, options.out, options.holdout, options.robot, load, options.seed)
    require(options.robot, f"{options.logs} is a LeRobot dataset. Give its arm's file with --robot.")
    require(not (load or options.holdout), "The last fifth of a dataset is held out. Leave out --holdout and the load.")
    from perception.robot.sysid.episodes import identify_episodes

    return identify_episodes(options.logs, options.out, options.robot, choice, options.seed)


def _identify(options: Namespace) -> None:
    require(
        bool(options.logs) != bool(options.signals), "Give LOGS to fit, or --signals DIR to get commands to record."
    )
    if options.signals:
        _write_signals(options)
        return
    result = _fit(options)
    from perception.report.text import describe_identification, servo_table

    lines = [
        *shared.aligned(servo_table(result)),
        *describe_identification(result),
        f"robot.xml and fit.png are in {options.out}. Next: sim2real policy -c {options.out / 'policy.yaml'}",
        f"For the whole pipeline: sim2real run -c {options.out / 'run.yaml'} ...",
    ]
    shared.report(options, lines, result)


def _policy(options: Namespace) -> None:
    from perception.formats.configs import load_values
    from perception.policy.config import make_policy_config

    flags = {name: getattr(options, name) for name in ("encoder", "dataset", "camera", "out", "observation")}
    if options.task:
        flags["task"] = {"name": options.task}
    if options.robot:
        flags["workcell"] = {"robot": options.robot}
    values = load_values(options.config, options.set, flags, shared.workcell_values(options), section="policy")
    source = str(options.config or options.workcell or "the command line")
    config = make_policy_config(values, source)
    if config.observation == "pixels" and config.dataset.exists():
        from perception.policy.pixel_inputs import with_dataset_defaults

        config = make_policy_config(with_dataset_defaults(values, config.dataset), source)
    if shared.printed_config(options, config):
        return
    from perception.policy.train import train_policy

    checkpoint = train_policy(config).checkpoint
    print(f"The policy is in {checkpoint}. Next: sim2real export {checkpoint}")


def _add_identify(commands: shared.Subcommands) -> None:
    summary = "System identification: fit the servo model to joint logs"
    identify = shared.add_command(commands, "identify", summary, _identify)
    identify.add_argument(
        "logs", type=Path, nargs="?", metavar="LOGS", help="a CSV file, a folder of them, or a LeRobot dataset"
    )
    identify.add_argument("--holdout", metavar="NAME", help="the log that only scores the fit (default: the last)")
    identify.add_argument("--load-kg", type=float, metavar="M", help="on a test bench: a mass that hangs down at zero")
    identify.add_argument("--load-m", type=float, metavar="L", help="its distance from the axis")
    identify.add_argument("--robot", type=Path, metavar="FILE", help="the arm's file, to fit and to update")
    identify.add_argument(
        "--signals", type=Path, metavar="DIR", help="write steps, a chirp and ramps to record, and stop"
    )
    identify.add_argument("--out", type=Path, default=Path("runs/identify"), help="(default: %(default)s)")
    identify.add_argument("--seed", type=shared.at_least(0), default=0)
    shared.add_arm_choice(identify)
    shared.add_json(identify)


def _add_policy(commands: shared.Subcommands) -> None:
    policy = shared.add_command(commands, "policy", "Train a policy on an encoder, or resume one", _policy)
    policy.add_argument("--task", help="reach, lift, place, or your own as module:Class (default: reach)")
    policy.add_argument("--observation", choices=["pose", "pixels"], help="what the policy reads (default: pose)")
    policy.add_argument(
        "--encoder", type=Path, help="its ONNX file, or with pixels its best.ckpt (default: that in runs/dann)"
    )
    policy.add_argument("--dataset", type=Path, help="the encoder's dataset (default: datasets/synthetic)")
    policy.add_argument("--camera", type=Path, help="a camera file for the simulated workcell")
    policy.add_argument("--out", type=Path, help="(default: runs/TASK)")
    shared.add_workcell(policy)
    shared.add_config(policy)


def add_commands(commands: shared.Subcommands) -> None:
    _add_identify(commands)
    _add_policy(commands)
