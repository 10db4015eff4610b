"""The commands that work on sets of images from any source: gap and translate."""

from argparse import Namespace
from pathlib import Path

from perception.cli import options as shared


def add_commands(commands: shared.Subcommands) -> None:
    _add_gap(commands)
    _add_translate(commands)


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
    from perception.evaluate.gap_conclusion import conclude
    from perception.report.text import gap_table

    rng = np.random.default_rng(options.seed)
    gap = measure_gap(options.a, options.b, options.features, options.max_images, rng)
    conclusion = conclude(gap)
    lines = [f"Features: {gap['features']}", *shared.aligned(gap_table(gap)), "", conclusion]
    shared.report(options, lines, {**gap, "conclusion": conclusion})


def _add_translate(commands: shared.Subcommands) -> None:
    summary = "Make a folder of simulated images look real, with a trained CycleGAN"
    parser = shared.add_command(commands, "translate", summary, _translate)
    parser.add_argument("checkpoint", type=Path, help="translator.ckpt, the best.ckpt beside it, or their folder")
    parser.add_argument("source", type=Path, help="a folder of images of any size, with or without labels")
    parser.add_argument("out", type=Path, help="a new folder, or one to resume")
    parser.add_argument("--seed", type=shared.at_least(0), default=0, help="of the generator's noise")


def _translate(options: Namespace) -> None:
    from perception.evaluate.translate import translate_folder

    counts = translate_folder(options.checkpoint, options.source, options.out, options.seed)
    resumed = f" {counts.already_done} were done already." if counts.already_done else ""
    labels = f" It also has the source's {counts.copied} label file(s)." if counts.copied else ""
    print(f"Translated {counts.translated} image(s) into {options.out}.{resumed}{labels}")
