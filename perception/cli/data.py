"""render, preview, calibrate and gap."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from perception.cli import options as shared
from perception.errors import require


def _render_config(options: Namespace) -> Any:
    from perception.formats.configs import load_config
    from perception.render.config import RenderConfig

    return load_config(RenderConfig, options.config, options.set, shared.part_flags(options))


def _render(options: Namespace) -> None:
    config = _render_config(options)
    if shared.printed_config(options, config):
        return
    require(options.n, "--n is missing. Say how many frames to render, such as --n 20000.")
    require(options.backend != "replicator", "This release has no Replicator back end. Use --backend warp.")
    from perception.render.job import render_dataset

    render_dataset(config, options.n, options.out, options.workers)
    print(f"The dataset is in {options.out}.")


def _preview(options: Namespace) -> None:
    config = _render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.render.preview import write_preview

    write_preview(config, options.n, options.real, options.out)
    print(f"Wrote {options.out}. Green outlines what is visible of the part, and magenta what is hidden.")


def _calibrate(options: Namespace) -> None:
    config = _render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.calibrate.search import calibrate

    out = options.out
    found = calibrate(config, options.real, options.camera, options.encoder, options.trials, options.frames, out)
    lines = [
        f"MMD to photos that the search did not use: {found['before']:.3f} before, {found['after']:.3f} after.",
        f"See {out / 'before_and_after.png'}.",
        f"Use it with `run -c {out / 'run.yaml'}`, or give render.yaml and fit.yaml there to `render` and `fit`."
        if found["after"] < found["before"]
        else "That is no nearer. Keep your ranges, or go on with more --trials.",
    ]
    shared.report(options, lines, found)


def _gap(options: Namespace) -> None:
    import numpy as np

    from perception.evaluate.gap import measure_gap
    from perception.evaluate.summary import gap_table

    gap = measure_gap(options.a, options.b, options.features, options.max_images, np.random.default_rng(options.seed))
    shared.report(options, [f"Features: {gap['features']}", *shared.aligned(gap_table(gap))], gap)


def add_commands(commands: Any) -> None:
    render = shared.add_command(commands, "render", "Render a labelled dataset, or resume one", _render)
    render.add_argument("--n", type=shared.at_least(1), help="frames in the dataset")
    render.add_argument("--out", type=Path, default=Path("datasets/synthetic"), help="(default: %(default)s)")
    render.add_argument("--workers", type=shared.at_least(1), help="processes (default: one a core, or one a GPU)")
    render.add_argument("--backend", choices=["auto", "warp", "replicator"], default="auto", help="only warp is built")

    preview = shared.add_command(commands, "preview", "Show a job's first frames with labels, beside photos", _preview)
    preview.add_argument("--n", type=shared.at_least(1), default=24, help="frames (default: %(default)s)")
    preview.add_argument("--real", type=Path, help="photos (default: datasets/real, if it exists)")
    preview.add_argument("--out", type=Path, default=Path("preview.png"), help="(default: %(default)s)")

    fitting = shared.add_command(commands, "calibrate", "Fit the randomization ranges to unlabelled photos", _calibrate)
    fitting.add_argument("--real", type=Path, default=Path("datasets/real"), help="photos (default: %(default)s)")
    fitting.add_argument("--camera", type=Path, help="their intrinsics (default: camera.json among them)")
    fitting.add_argument("--encoder", type=Path, help="a first encoder, .onnx or .ckpt, whose poses aim the viewpoints")
    fitting.add_argument("--trials", type=shared.at_least(1), default=60, help="(default: %(default)s)")
    fitting.add_argument("--frames", type=shared.at_least(4), default=96, help="in a trial (default: %(default)s)")
    fitting.add_argument("--out", type=Path, default=Path("runs/calibration"), help="(default: %(default)s)")
    shared.add_json(fitting)
    for parser in (render, preview, fitting):
        shared.add_part(parser, "default: a built-in part")
        shared.add_config(parser)

    gap = shared.add_command(commands, "gap", "Measure FID, KID and MMD between two sets of images", _gap)
    gap.add_argument("a", type=Path, metavar="A", help="a folder or dataset, usually the renders")
    gap.add_argument("b", type=Path, metavar="B", help="another, usually the photos; the floor is measured on it")
    gap.add_argument(
        "--features",
        default="inception",
        help="inception (default), a .pth of its weights, dinov2, a timm model, or an encoder's .onnx or .ckpt",
    )
    gap.add_argument("--max-images", type=int, default=2000, help="sampled from each side (default: %(default)s)")
    gap.add_argument("--seed", type=shared.at_least(0), default=0)
    shared.add_json(gap)
