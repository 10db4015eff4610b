"""render, preview, check-replicator, convert, calibrate and gap."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from perception.cli import options as shared
from perception.errors import require


def _render_config(options: Namespace) -> Any:
    from perception.formats.configs import load_config
    from perception.render.config import RenderConfig

    scenery = {"robot": getattr(options, "robot", None), "camera": getattr(options, "frame_camera", None)}
    config = load_config(RenderConfig, options.config, options.set, shared.part_flags(options) | scenery)
    if not getattr(options, "workcell", None):
        return config
    from perception.robot.envs.view_ranges import for_workcell_file

    return for_workcell_file(config, options.workcell)


def _source(options: Namespace, config: Any, out: str | None = None) -> tuple[Any, Any]:
    """The back end, and the assets."""
    from perception.console import say
    from perception.render.backends import choose_backend
    from perception.render.frame_generator import load_assets
    from perception.render.from_bop import BopScenes
    from perception.render.replicator.discovery import find_isaac
    from perception.scene.assets import describe

    require(config.mesh or not options.from_bop, "--from-bop needs the part's --mesh, such as models/obj_000001.ply.")
    assets = load_assets(config)
    say(describe(*assets.part_meshes))
    if options.from_bop:
        return BopScenes(options.from_bop, assets.mesh.part, config), assets
    isaac = None if options.backend == "warp" else find_isaac(options.isaac_python, options.isaac_timeout)
    return choose_backend(options.backend, isaac, config, out), assets


def _render(options: Namespace) -> None:
    config = _render_config(options)
    if shared.printed_config(options, config):
        return
    require(options.n, "--n is missing. Say how many frames to render, such as --n 20000.")
    from perception.render.job import render_dataset

    backend, assets = _source(options, config, options.out)
    render_dataset(config, options.n, options.out, options.workers, assets, backend, options.ray)
    print(f"The dataset is in {options.out}.")


def _preview(options: Namespace) -> None:
    config = _render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.render.preview import write_preview

    backend, assets = _source(options, config)
    write_preview(backend, config, assets, options.n, options.real, options.out)
    print(f"Wrote {options.out}. Green outlines what is visible of the part, and magenta what is hidden.")


def _check_replicator(options: Namespace) -> None:
    config = _render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.render.backends import Replicator
    from perception.render.replicator.discovery import find_isaac

    backend, failed = Replicator(find_isaac(options.isaac_python, options.isaac_timeout), config), False
    from perception.pipeline.replicator_checks import check_replicator

    for finding in check_replicator(backend, config, options.n):
        failed |= finding.state != "ok"
        print(f"{'pass' if finding.state == 'ok' else 'FAIL'}  {finding.name:12}  {finding.detail}", flush=True)
    if failed:
        sys.exit(1)


def _convert(options: Namespace) -> None:
    from perception.formats.convert import convert_dataset
    from perception.formats.dataset import Dataset

    dataset = Dataset(options.dataset)
    convert_dataset(dataset, options.to, options.out)
    print(f"{len(dataset):,} frames are in {options.out}, as {options.to.upper()}.")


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
    from perception.report.text import gap_table

    gap = measure_gap(options.a, options.b, options.features, options.max_images, np.random.default_rng(options.seed))
    shared.report(options, [f"Features: {gap['features']}", *shared.aligned(gap_table(gap))], gap)


def _add_isaac(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--isaac-python", type=Path, metavar="PATH", help="Isaac Sim's python.sh (default: found, if it is installed)"
    )
    parser.add_argument(
        "--isaac-timeout",
        type=shared.at_least(1),
        default=120,
        metavar="SECONDS",
        help="after which a frame counts as hung; starting may take ten times as long (default: %(default)s)",
    )


def _add_source(parser: ArgumentParser) -> None:
    parser.add_argument("--robot", type=Path, metavar="FILE", help="MJCF or URDF, drawn near the part in random poses")
    parser.add_argument(
        "--camera", type=Path, dest="frame_camera", metavar="FILE", help="draw whole frames, as this camera takes them"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--backend",
        choices=["auto", "warp", "replicator"],
        default="auto",
        help="(default: auto, which is replicator where there are Isaac Sim and an RTX card)",
    )
    source.add_argument("--from-bop", type=Path, metavar="DIR", help="cut the frames from these labelled BOP scenes")
    _add_isaac(parser)


def add_commands(commands: Any) -> None:
    render = shared.add_command(commands, "render", "Render a labelled dataset, or resume one", _render)
    render.add_argument("--n", type=shared.at_least(1), help="frames in the dataset")
    render.add_argument("--out", default="datasets/synthetic", help="a folder or an fsspec URL (default: %(default)s)")
    render.add_argument("--workers", type=shared.at_least(1), help="processes (default: one a core, or one a GPU)")
    render.add_argument("--ray", metavar="ADDRESS", help="spread the shards over this Ray cluster; local starts one")
    _add_source(render)

    preview = shared.add_command(commands, "preview", "Show a job's first frames with labels, beside photos", _preview)
    preview.add_argument("--n", type=shared.at_least(1), default=24, help="frames (default: %(default)s)")
    preview.add_argument("--real", type=Path, help="photos (default: datasets/real, if it exists)")
    preview.add_argument("--out", type=Path, default=Path("preview.png"), help="(default: %(default)s)")
    _add_source(preview)

    check = shared.add_command(commands, "check-replicator", "Test Isaac Sim on this machine", _check_replicator)
    check.add_argument("--n", type=shared.at_least(1), default=10_000, help="in the long run (default: %(default)s)")
    _add_isaac(check)

    convert = shared.add_command(commands, "convert", "Write a dataset as plain BOP scenes or as COCO", _convert)
    convert.add_argument(
        "dataset", type=Path, nargs="?", default=Path("datasets/synthetic"), help="(default: %(default)s)"
    )
    convert.add_argument("--to", choices=["bop", "coco"], required=True)
    convert.add_argument("--out", type=Path, required=True, metavar="DIR")

    fitting = shared.add_command(commands, "calibrate", "Fit the randomization ranges to unlabelled photos", _calibrate)
    fitting.add_argument("--real", type=Path, default=Path("datasets/real"), help="photos (default: %(default)s)")
    fitting.add_argument("--camera", type=Path, help="their intrinsics (default: camera.json among them)")
    fitting.add_argument("--encoder", type=Path, help="a first encoder, .onnx or .ckpt, whose poses aim the viewpoints")
    fitting.add_argument("--trials", type=shared.at_least(1), default=60, help="(default: %(default)s)")
    fitting.add_argument("--frames", type=shared.at_least(4), default=96, help="in a trial (default: %(default)s)")
    fitting.add_argument("--out", type=Path, default=Path("runs/calibration"), help="(default: %(default)s)")
    shared.add_json(fitting)
    for parser in (render, preview):
        parser.add_argument(
            "--workcell",
            "--cell",
            type=Path,
            metavar="FILE",
            help="draw this cell's robot, and cover its camera's views",
        )
    for parser in (render, preview, check, fitting):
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
