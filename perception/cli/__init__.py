"""The `sim2real` and `lightning` commands: arguments and printing, no logic.

Handlers import what they need when they run, which keeps `--help` instant.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence

from perception import __version__
from perception.cli import data, episodes, hardware, images, models, project, robots, ros
from perception.cli.options import Subcommands
from perception.errors import DISK_FULL, UserError

_LIGHTNING_COMMANDS = {
    "fit": "Train an encoder, with domain adaptation to unlabelled photos",
    "validate": "Score a checkpoint on held-out renders",
    "test": "Score a checkpoint on a labelled BOP scene, or on a folder with labels.csv",
}
_LIGHTNING_EPILOG = (
    "Every key is also a flag, such as --trainer.max_steps, --data.synthetic, --data.real or, for test, --data.test."
)


def _add_lightning_help(commands: Subcommands) -> None:
    """These parsers only serve a quick --help. LightningCLI does the parsing, and takes seconds to import."""
    for name, summary in _LIGHTNING_COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary}.", epilog=_LIGHTNING_EPILOG)
        command.add_argument("-c", "--config", help="such as configs/dann.yaml; may repeat")
        command.add_argument("--ckpt_path", help="(default: last.ckpt in trainer.default_root_dir)")
        command.add_argument("--print_config", action="store_true", help="print every key with its value, and stop")
        command.add_argument("--help-all", action="store_true", help="describe every key")


def _parser() -> argparse.ArgumentParser:
    description = "Sim-to-real perception and control: from simulated images and unlabelled photos to ONNX models."
    parser = argparse.ArgumentParser("sim2real", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    project.add_commands(commands)
    data.add_commands(commands)
    images.add_commands(commands)
    _add_lightning_help(commands)
    robots.add_commands(commands)
    episodes.add_commands(commands)
    models.add_commands(commands)
    hardware.add_commands(commands)
    ros.add_commands(commands)
    return parser


def _run_lightning_command(arguments: Sequence[str]) -> None:
    from perception.training.cli import run_command
    from perception.training.selection import BEST

    last_checkpoint = run_command(["--help" if argument == "--help-all" else argument for argument in arguments])
    is_first_process = os.environ.get("LOCAL_RANK", "0") == "0"
    if arguments[0] == "fit" and is_first_process:
        best_checkpoint = last_checkpoint.with_name(BEST)
        print(f"The encoder is in {best_checkpoint}. Next: sim2real export {best_checkpoint}")


def _dispatch(arguments: Sequence[str]) -> None:
    started = time.monotonic()
    wants_help = "-h" in arguments or "--help" in arguments
    if arguments and arguments[0] in _LIGHTNING_COMMANDS and not wants_help:
        _run_lightning_command(arguments)
    else:
        options = _parser().parse_args(arguments, argparse.Namespace(started=started))
        options.handler(options)


def _describe_os_error(error: OSError) -> str:
    if error.errno not in DISK_FULL:
        return f"{error}. Check the path and its permissions."
    return (
        f"There is no room for {error.filename or 'a file'} ({error.strerror}). "
        "Finished work is kept: free some space, and give the same command again."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno is None:
            raise
        print(f"error: {_describe_os_error(error)}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. Finished work is kept.", file=sys.stderr)
        sys.exit(130)


def lightning() -> None:
    """`lightning fit`, `validate` and `test`, which Lightning itself no longer installs."""
    parser = argparse.ArgumentParser("lightning", description="Train and score a sim2real-perception encoder.")
    parser.add_argument("command", choices=_LIGHTNING_COMMANDS, help="add --help after it for its options")
    parser.parse_args(sys.argv[1:2])
    main()
