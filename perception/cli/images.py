"""The commands that work on sets of images from any source: gap and translate."""

from argparse import Namespace
from pathlib import Path

from perception.cli import options as shared


def add_commands(commands: shared.Subcommands) -> None:
    _add_gap(commands)


def _add_gap(commands: shared.Subcommands) -> None:
    parser = shared.add_command(commands, "gap", "Measure FID, KID and MMD between two sets of images", _gap)
    parser.add_argument("a", type=Path, metavar="A", help="a folder or dataset, usually the renders")
    parser.add_argument("b", type=Path, metavar="B", help="another, usually the photos; the floor is measured on it")
    parser.add_argument(
        "--features",
        default="inception",
        help="inception (default), a .pth of its weights, dinov2, a timm model, or an encoder's .onnx or .ckpt",
    )
    parser.add_argument("--max-images", type=int, default=2000, help="sampled from each side (default: %(default)s)")
    parser.add_argument("--seed", type=shared.at_least(0), default=0)
    shared.add_json(parser)


def _gap(options: Namespace) -> None:
    import numpy as np

    from perception.evaluate.gap import measure_gap
    from perception.report.text import gap_table

    rng = np.random.default_rng(options.seed)
    gap = measure_gap(options.a, options.b, options.features, options.max_images, rng)
    lines = [f"Features: {gap['features']}", *shared.aligned(gap_table(gap))]
    shared.report(options, lines, dict(gap))
