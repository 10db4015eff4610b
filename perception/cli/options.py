"""Arguments and printing that several commands share."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from perception.errors import require
from perception.pipeline.presets import PRESETS
from perception.render.registry import AUTO, BackendOptions, backend_names

if TYPE_CHECKING:
    from perception.formats.lerobot.joints import ArmChoice

Subcommands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_JSON_FORMAT_VERSION = 1


def add_command(
    commands: Subcommands, name: str, summary: str, handler: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary}.")
    parser.set_defaults(handler=handler)
    return parser


def at_least(minimum: int) -> Callable[[str], int]:
    """An argparse type for whole numbers from `minimum` up."""

    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text} is too small; give at least {minimum}")
        return int(text)

    return whole_number


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, help="a YAML file with what differs from the defaults")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override one key; may repeat")
    parser.add_argument("--print-config", action="store_true", help="print every key with its value, and stop")


def printed_config(options: argparse.Namespace, config: Any) -> bool:
    """Prints a config dataclass if --print-config was given, and returns whether it was."""
    from perception.formats.configs import to_dict, to_yaml

    if options.print_config:
        print(to_yaml(to_dict(config)), end="")
    return options.print_config


def add_part(parser: argparse.ArgumentParser, without: str) -> None:
    """`without` says in the help what happens without --mesh."""
    parser.add_argument(
        "--mesh", type=Path, nargs="+", help=f"the part, or several: OBJ, PLY, STL, GLB, USD or STEP ({without})"
    )
    parser.add_argument(
        "--clutter", type=Path, nargs="+", metavar="PATH", help="meshes, or folders of them, to lay around the part"
    )
    parser.add_argument("--units", choices=["m", "cm", "mm", "in"], help="the mesh's units (default: from its size)")
    parser.add_argument("--up", metavar="AXIS", help="x, y or z, or as --up=-y (default: z, or the format's own)")
    parser.add_argument("--object-id", type=int, help="its id in labels (default: N in obj_N.ply, or 1)")
    parser.add_argument("--symmetry", help="none, ball, or axes such as z:6 or z:round,x:2 (default: auto)")
    parser.add_argument("--seed", type=int, help="(default: 0)")


def part_flags(options: argparse.Namespace) -> dict[str, Any]:
    """The keys of a render config that `add_part`'s flags set."""
    flags = {name: getattr(options, name, None) for name in ("units", "up", "object_id", "symmetry", "seed")}
    flags["clutter_meshes"] = getattr(options, "clutter", None)
    meshes = getattr(options, "mesh", None)
    if meshes:
        flags["mesh"] = meshes[0]
        flags["more_meshes"] = meshes[1:] or None
    return {name: value for name, value in flags.items() if value is not None}


def add_backend(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--backend",
        choices=[AUTO, *backend_names()],
        default=AUTO,
        help="(default: auto, which is replicator where there are Isaac Sim and an RTX card)",
    )


def add_isaac(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--isaac-python", type=Path, metavar="PATH", help="Isaac Sim's python.sh (default: found, if it is installed)"
    )
    parser.add_argument(
        "--isaac-timeout",
        type=at_least(1),
        default=BackendOptions.isaac_timeout,
        metavar="SECONDS",
        help="after which a step counts as hung; starting may take ten times as long (default: %(default)s)",
    )


def backend_options(options: argparse.Namespace) -> BackendOptions:
    return BackendOptions(isaac_python=options.isaac_python, isaac_timeout=options.isaac_timeout)


def add_preset(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--preset", choices=list(PRESETS), help=help_text)


def add_arm_choice(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a LeRobot dataset")
    group.add_argument("--arm", metavar="NAME", help="such as left, if it has two (default: the first)")
    group.add_argument("--calibration", type=Path, metavar="FILE", help="LeRobot's, for readings from -100 to 100")
    group.add_argument(
        "--units", choices=["degrees", "normalized", "radians"], help="of the readings, if it is unclear"
    )


def arm_choice(options: argparse.Namespace) -> "ArmChoice":
    from perception.formats.lerobot.joints import ArmChoice

    return ArmChoice(options.arm, options.units, options.calibration)


def add_workcell(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--robot", type=Path, metavar="FILE", help="MJCF, URDF, xacro or YAML (default: a built-in arm)"
    )
    parser.add_argument(
        "--workcell", "--cell", type=Path, metavar="FILE", help="a YAML file of the arm, camera mount, table and region"
    )


def workcell_values(options: argparse.Namespace) -> dict[str, Any]:
    """The keys of a policy config that --workcell sets."""
    from perception.formats.configs import build, read_yaml
    from perception.robot.config import WorkcellConfig

    if not getattr(options, "workcell", None):
        return {}
    values = read_yaml(options.workcell)
    build(WorkcellConfig, values, str(options.workcell))  # Checked here, so that a message names this file.
    return {"workcell": values}


def min_confidence(options: argparse.Namespace) -> float:
    """The value of --min-confidence, or its default."""
    from perception.runtime.pose.estimator import MIN_CONFIDENCE

    value = MIN_CONFIDENCE if options.min_confidence is None else options.min_confidence
    require(0 <= value <= 1, f"--min-confidence is {value}. It must be between 0 and 1.")
    return value


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def report(options: argparse.Namespace, lines: list[str], figures: Mapping[str, object]) -> None:
    """Prints `lines`, and writes `figures` to the --json file if there is one."""
    from perception.formats.files import announce_replacing, write_json

    print("\n".join(lines))
    if options.json:
        announce_replacing(options.json)
        write_json(options.json, {"format_version": _JSON_FORMAT_VERSION, **figures})


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's rows as lines of text, with the columns padded to line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
