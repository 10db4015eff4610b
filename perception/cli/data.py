"""The commands that make and inspect datasets: render, preview, check-replicator, convert and calibrate."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perception.cli import options as shared
from perception.console import say
from perception.errors import require
from perception.render.registry import AUTO, BackendOptions, backend_names, choose_backend

if TYPE_CHECKING:
    from perception.render.backends import Backend
    from perception.render.config import RenderConfig
    from perception.robot.config import WorkcellConfig
    from perception.robot.tasks import Task
    from perception.scene.assets import Assets


def add_commands(commands: Any) -> None:
    """`commands` is the result of argparse's `add_subparsers`."""
    _add_render(commands)
    _add_preview(commands)
    _add_check_replicator(commands)
    _add_convert(commands)
    _add_calibrate(commands)


def _add_render(commands: Any) -> None:
    parser = shared.add_command(commands, "render", "Render a labelled dataset, or resume one", _render)
    parser.add_argument("--n", type=shared.at_least(1), help="frames in the dataset")
    parser.add_argument("--out", default="datasets/synthetic", help="a folder or an fsspec URL (default: %(default)s)")
    parser.add_argument("--workers", type=shared.at_least(1), help="processes (default: one a core, or one a GPU)")
    parser.add_argument("--ray", metavar="ADDRESS", help="spread the shards over this Ray cluster; local starts one")
    _add_scene_arguments(parser)
    _add_backend_arguments(parser)
    _add_render_config_arguments(parser)


def _render(options: Namespace) -> None:
    config = _load_render_config(options)
    if shared.printed_config(options, config):
        return
    require(options.n, "--n is missing. Say how many frames to render, such as --n 20000.")
    if options.observation == "pixels":
        from perception.robot.envs.pixel_dataset import render_workcell_dataset

        workcell, task = _load_workcell_and_task(options)
        render_workcell_dataset(config, options.n, options.out, workcell, task, options.workers, options.ray)
        print(f"The dataset is in {options.out}.")
        return
    from perception.render.job import render_dataset

    assets = _load_assets(options, config)
    backend = _create_backend(options, config, assets, options.out)
    render_dataset(
        config, options.n, options.out, workers=options.workers, assets=assets, backend=backend, ray=options.ray
    )
    print(f"The dataset is in {options.out}.")


def _add_preview(commands: Any) -> None:
    parser = shared.add_command(commands, "preview", "Show a job's first frames with labels, beside photos", _preview)
    parser.add_argument("--n", type=shared.at_least(1), default=24, help="frames (default: %(default)s)")
    parser.add_argument("--real", type=Path, help="photos (default: datasets/real, if it exists)")
    parser.add_argument(
        "--encoder", type=Path, help="a first encoder, .onnx or .ckpt, with which to crop the photos like the frames"
    )
    parser.add_argument("--out", type=Path, default=Path("preview.png"), help="(default: %(default)s)")
    _add_scene_arguments(parser)
    _add_backend_arguments(parser)
    _add_render_config_arguments(parser)


def _preview(options: Namespace) -> None:
    config = _load_render_config(options)
    if shared.printed_config(options, config):
        return
    if options.observation == "pixels":
        require(not options.encoder, "With --observation pixels the frames are whole too. Leave out --encoder.")
        _preview_workcell(options, config)
        return
    from perception.render.preview import crop_count, write_preview

    crops = []
    if options.encoder:
        from perception.evaluate.photo_crops import crop_photos

        crops = crop_photos(options.encoder, options.real or Path("datasets/real"), crop_count(options.n))
    assets = _load_assets(options, config)
    backend = _create_backend(options, config, assets)
    write_preview(backend, config, assets, options.n, options.real, options.out, crops)
    print(f"Wrote {options.out}. Green outlines what is visible of the part, and magenta what is hidden.")


def _preview_workcell(options: Namespace, config: RenderConfig) -> None:
    from perception.render.preview import write_sheet
    from perception.robot.envs.pixel_dataset import WorkcellFrames, dataset_workcell

    workcell_config, task = _load_workcell_and_task(options)
    workcell = dataset_workcell(config, workcell_config, task)
    frames = WorkcellFrames(workcell, task, config).frames(range(options.n))
    write_sheet(frames, [workcell.part], options.real, options.out)
    print(f"Wrote {options.out}. Green outlines and marks the part, and cyan the arm and its tool.")


def _add_check_replicator(commands: Any) -> None:
    parser = shared.add_command(commands, "check-replicator", "Test Isaac Sim on this machine", _check_replicator)
    parser.add_argument(
        "--n", type=shared.at_least(1), default=10_000, help="frames in the long run (default: %(default)s)"
    )
    _add_isaac_arguments(parser)
    _add_render_config_arguments(parser)


def _check_replicator(options: Namespace) -> None:
    config = _load_render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.render.backends.replicator import Replicator

    backend = Replicator.create(config, _backend_options(options))
    # The checks import USD, and `create` has just given a plain message if that is not installed.
    from perception.pipeline.replicator_checks import check_replicator

    all_passed = True
    for finding in check_replicator(backend, config, options.n):
        passed = finding.state == "ok"
        all_passed &= passed
        print(f"{'pass' if passed else 'FAIL'}  {finding.name:12}  {finding.detail}", flush=True)
    if not all_passed:
        sys.exit(1)


def _add_convert(commands: Any) -> None:
    parser = shared.add_command(commands, "convert", "Write a dataset as plain BOP scenes or as COCO", _convert)
    parser.add_argument(
        "dataset", type=Path, nargs="?", default=Path("datasets/synthetic"), help="(default: %(default)s)"
    )
    parser.add_argument("--to", choices=["bop", "coco"], required=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")


def _convert(options: Namespace) -> None:
    from perception.formats.convert import convert_dataset
    from perception.formats.dataset import Dataset

    dataset = Dataset(options.dataset)
    convert_dataset(dataset, options.to, options.out)
    print(f"{len(dataset):,} frames are in {options.out}, as {options.to.upper()}.")


def _add_calibrate(commands: Any) -> None:
    parser = shared.add_command(commands, "calibrate", "Fit the randomization ranges to unlabelled photos", _calibrate)
    parser.add_argument("--real", type=Path, default=Path("datasets/real"), help="photos (default: %(default)s)")
    parser.add_argument("--camera", type=Path, help="their intrinsics (default: camera.json among them)")
    parser.add_argument("--encoder", type=Path, help="a first encoder, .onnx or .ckpt, whose poses set the viewpoints")
    parser.add_argument("--trials", type=shared.at_least(1), default=60, help="(default: %(default)s)")
    parser.add_argument("--frames", type=shared.at_least(4), default=96, help="in a trial (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/calibration"), help="(default: %(default)s)")
    shared.add_json(parser)
    _add_render_config_arguments(parser)


def _calibrate(options: Namespace) -> None:
    config = _load_render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.calibrate.search import calibrate

    out = options.out
    result = calibrate(config, options.real, options.camera, options.encoder, options.trials, options.frames, out)
    if result["after"] < result["before"]:
        advice = (
            f"Use it with `run -c {out / 'run.yaml'}`, or give render.yaml and fit.yaml there to `render` and `fit`."
        )
    else:
        advice = "That is no nearer. Keep your ranges, or go on with more --trials."
    lines = [
        f"MMD to photos that the search did not use: {result['before']:.3f} before, {result['after']:.3f} after.",
        f"See {out / 'before_and_after.png'}.",
        advice,
    ]
    shared.report(options, lines, dict(result))


def _add_render_config_arguments(parser: ArgumentParser) -> None:
    shared.add_part(parser, "default: a built-in part")
    shared.add_config(parser)


def _add_scene_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--observation",
        choices=["pose", "pixels"],
        default="pose",
        help="pose: views of the part, for a pose encoder (default); pixels: a workcell's frames, for a visuomotor one",
    )
    parser.add_argument(
        "--task", help="with pixels, what the arm does: reach (default), lift, place, module:Class or none"
    )
    parser.add_argument("--robot", type=Path, metavar="FILE", help="an arm, drawn near the part in random poses")
    parser.add_argument(
        "--camera", type=Path, dest="frame_camera", metavar="FILE", help="draw full frames, as this camera takes them"
    )
    parser.add_argument(
        "--workcell",
        "--cell",
        type=Path,
        metavar="FILE",
        help="draw this workcell's robot, and cover its camera's views",
    )


def _add_backend_arguments(parser: ArgumentParser) -> None:
    frame_source = parser.add_mutually_exclusive_group()
    frame_source.add_argument(
        "--backend",
        choices=[AUTO, *backend_names()],
        default=AUTO,
        help="(default: auto, which is replicator where there are Isaac Sim and an RTX card)",
    )
    frame_source.add_argument(
        "--from-bop", type=Path, metavar="DIR", help="cut the frames from these labelled BOP scenes"
    )
    _add_isaac_arguments(parser)


def _add_isaac_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--isaac-python", type=Path, metavar="PATH", help="Isaac Sim's python.sh (default: found, if it is installed)"
    )
    parser.add_argument(
        "--isaac-timeout",
        type=shared.at_least(1),
        default=BackendOptions.isaac_timeout,
        metavar="SECONDS",
        help="after which a frame counts as hung; starting may take ten times as long (default: %(default)s)",
    )


def _load_render_config(options: Namespace) -> RenderConfig:
    from perception.formats.configs import load_config
    from perception.render.config import RenderConfig

    # Only `render` and `preview` have --robot, --workcell and this meaning of --camera.
    flags = shared.part_flags(options)
    flags["robot"] = getattr(options, "robot", None)
    flags["camera"] = getattr(options, "frame_camera", None)
    workcell_file = getattr(options, "workcell", None)

    config = load_config(RenderConfig, options.config, options.set, flags)
    if getattr(options, "observation", None) == "pixels":
        return config
    require(not getattr(options, "task", None), "--task is for whole frames of a workcell. Add --observation pixels.")
    if workcell_file is None:
        return config
    from perception.robot.envs.view_ranges import for_workcell_file

    return for_workcell_file(config, workcell_file)


def _load_workcell_and_task(options: Namespace) -> tuple[WorkcellConfig, Task | None]:
    """What `--observation pixels` draws."""
    from perception.formats.configs import build, load_config
    from perception.robot.config import WorkcellConfig
    from perception.robot.tasks import Task

    require(
        options.backend in (AUTO, "warp") and not options.from_bop,
        "--observation pixels is drawn only by the built-in rasterizer. Leave out --backend and --from-bop.",
    )
    workcell = load_config(WorkcellConfig, options.workcell)
    if options.task == "none":
        return workcell, None
    values: dict[str, object] = {"name": options.task or "reach"}
    if workcell.control_hz:
        values["control_hz"] = workcell.control_hz
    return workcell, build(Task, values, "--task", "task.")


def _load_assets(options: Namespace, config: RenderConfig) -> Assets:
    """Loads the parts, and describes them to the user."""
    from perception.render.frame_generator import load_assets

    if options.from_bop:
        require(config.mesh, "--from-bop needs the part's --mesh, such as models/obj_000001.ply.")
    assets = load_assets(config)
    say(assets.describe())
    return assets


def _create_backend(options: Namespace, config: RenderConfig, assets: Assets, out: str | None = None) -> Backend:
    if options.from_bop:
        from perception.render.backends.bop_scenes import BopScenes

        return BopScenes(options.from_bop, assets.mesh.part, config)
    return choose_backend(options.backend, config, _backend_options(options), out)


def _backend_options(options: Namespace) -> BackendOptions:
    return BackendOptions(isaac_python=options.isaac_python, isaac_timeout=options.isaac_timeout)
