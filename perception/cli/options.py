"""Arguments that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_command(
    commands: Any, name: str, summary: str, handler: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary}.")
    parser.set_defaults(handler=handler)
    return parser


def at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"{text} is too small; give at least {low}")
        return int(text)

    return whole_number


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, help="a YAML file with what differs from the defaults")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override one key; may repeat")
    parser.add_argument("--print-config", action="store_true", help="print every key with its value, and stop")


def printed_config(options: argparse.Namespace, config: Any) -> bool:
    """Prints the config if that is all that was asked for."""
    from perception.formats.configs import to_dict, to_yaml

    if options.print_config:
        print(to_yaml(to_dict(config)), end="")
    return options.print_config


def add_part(parser: argparse.ArgumentParser, without: str) -> None:
    parser.add_argument(
        "--mesh", type=Path, nargs="+", help=f"the part, or several: OBJ, PLY, STL, GLB, USD or STEP ({without})"
    )
    parser.add_argument("--units", choices=["m", "cm", "mm", "in"], help="the mesh's units (default: from its size)")
    parser.add_argument("--up", metavar="AXIS", help="x, y or z, or as --up=-y (default: z, or the format's own)")
    parser.add_argument("--object-id", type=int, help="its id in labels (default: N in obj_N.ply, or 1)")
    parser.add_argument("--symmetry", help="none, or axes such as z:6 or z:round,x:2 (default: auto, from the mesh)")
    parser.add_argument("--seed", type=int, help="(default: 0)")


def part_flags(options: argparse.Namespace) -> dict[str, Any]:
    flags = {name: getattr(options, name, None) for name in ("units", "up", "object_id", "symmetry", "seed")}
    if getattr(options, "mesh", None):
        flags |= {"mesh": options.mesh[0], "more_meshes": options.mesh[1:] or None}
    return {name: value for name, value in flags.items() if value is not None}


def add_workcell(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--robot", type=Path, metavar="FILE", help="the arm's MJCF or URDF (default: a built-in arm)")
    parser.add_argument(
        "--workcell", "--cell", type=Path, metavar="FILE", help="a YAML file of the arm, camera mount, table and region"
    )


def workcell_values(options: argparse.Namespace) -> dict[str, Any]:
    """What --cell adds to a policy's config."""
    from perception.formats.configs import build, read_yaml
    from perception.robot.config import WorkcellConfig

    if not getattr(options, "workcell", None):
        return {}
    values = read_yaml(options.workcell)
    build(WorkcellConfig, values, str(options.workcell))
    return {"workcell": values}


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def report(options: argparse.Namespace, lines: list[str], figures: dict[str, Any]) -> None:
    from perception.formats.files import announce_replacing, write_json

    print("\n".join(lines))
    if options.json:
        announce_replacing(options.json)
        write_json(options.json, {"format_version": 1, **figures})


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(workcell.ljust(width) for workcell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
