"""The commands that make and inspect datasets: render, preview, check-replicator, convert and calibrate."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perception.cli import options as shared
from perception.console import say
from perception.errors import require
from perception.pipeline.presets import render_values
from perception.render.registry import AUTO, choose_backend, other_usable_backends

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
    if options.observation == "pixels" and options.from_replicator:
        from perception.formats.basic_writer_export import write_image_folder

        write_image_folder(options.from_replicator, options.label, Path(options.out), options.n)
    else:
        require(options.n, "--n is missing. Say how many frames to render, such as --n 20000.")
        render = _render_workcell if options.observation == "pixels" else _render_part
        render(options, config)
    print(f"The dataset is in {options.out}.")


def _render_part(options: Namespace, config: RenderConfig) -> None:
    from perception.render.job import render_dataset

    assets = _load_assets(options, config)
    backend = _create_backend(options, config, assets, options.out)
    if not (options.from_bop or options.from_replicator):
        _say_expected_times(options, config, assets, backend, lambda backend: backend)
    render_dataset(config, options.n, options.out, options.workers, assets, backend, options.ray)


def _render_workcell(options: Namespace, config: RenderConfig) -> None:
    from perception.robot.envs.pixel_dataset import (
        dataset_workcell,
        manifest_assets,
        render_workcell_dataset,
        workcell_backend,
    )

    workcell_config, task = _load_workcell_and_task(options)
    workcell = dataset_workcell(config, workcell_config, task)
    backend = choose_backend(options.backend, config, shared.backend_options(options), options.out)
    for_workcell = partial(workcell_backend, workcell=workcell, task=task, config=config)
    _say_expected_times(options, config, manifest_assets(config, workcell.mesh), backend, for_workcell)
    render_workcell_dataset(config, options.n, options.out, workcell, task, options.workers, options.ray, backend)


def _say_expected_times(
    options: Namespace, config: RenderConfig, assets: Assets, chosen: Backend, adapt: Callable[[Backend], Backend]
) -> None:
    """`adapt` gives a back end's counterpart for this kind of dataset. A cluster's speed is not known here."""
    from perception.render.expected_time import is_long_job, say_expected_times

    if is_long_job(options.n, config, assets) and not options.ray:
        backends = [chosen, *other_usable_backends(chosen, config, shared.backend_options(options))]
        say_expected_times(options.n, [adapt(backend) for backend in backends], config, assets)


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
    from perception.robot.envs.pixel_dataset import dataset_workcell, manifest_assets, workcell_backend

    workcell_config, task = _load_workcell_and_task(options)
    workcell = dataset_workcell(config, workcell_config, task)
    backend = workcell_backend(
        choose_backend(options.backend, config, shared.backend_options(options)), workcell, task, config
    )
    with backend.open(config, manifest_assets(config, workcell.mesh), worker_index=0) as frames:
        write_sheet(frames(range(options.n)), [workcell.part], options.real, options.out)
    print(f"Wrote {options.out}. Green outlines and marks the part, and cyan the arm and its tool.")


def _add_check_replicator(commands: Any) -> None:
    parser = shared.add_command(commands, "check-replicator", "Test Isaac Sim on this machine", _check_replicator)
    parser.add_argument(
        "--n", type=shared.at_least(1), default=10_000, help="frames in the long run (default: %(default)s)"
    )
    shared.add_isaac(parser)
    _add_render_config_arguments(parser)


def _check_replicator(options: Namespace) -> None:
    config = _load_render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.render.backends.replicator import Replicator

    backend = Replicator.create(config, shared.backend_options(options))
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
    shared.add_backend(parser)
    shared.add_isaac(parser)
    _add_render_config_arguments(parser)


def _calibrate(options: Namespace) -> None:
    config = _load_render_config(options)
    if shared.printed_config(options, config):
        return
    from perception.calibrate.search import calibrate
    from perception.calibrate.study import started_backend

    out = options.out
    backend_name = options.backend
    if backend_name == AUTO:
        backend_name = started_backend(out) or AUTO
    backend = choose_backend(backend_name, config, shared.backend_options(options))
    result = calibrate(
        config,
        options.real,
        options.camera,
        options.encoder,
        options.trials,
        options.frames,
        out,
        backend,
        options.preset,
    )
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
    shared.add_preset(parser, "the images' size, as a run with that preset has it (default: small)")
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
    shared.add_backend(frame_source)
    frame_source.add_argument(
        "--from-bop", type=Path, metavar="DIR", help="cut the frames from these labelled BOP scenes"
    )
    frame_source.add_argument(
        "--from-replicator", type=Path, metavar="DIR", help="take the frames from what Replicator's BasicWriter wrote"
    )
    parser.add_argument("--label", metavar="CLASS", help="the part's semantic class there (default: the only one)")
    shared.add_isaac(parser)


def _load_render_config(options: Namespace) -> RenderConfig:
    from perception.formats.configs import load_config
    from perception.render.config import RenderConfig

    # Only `render` and `preview` have --robot, --workcell and this meaning of --camera.
    flags = shared.part_flags(options)
    flags["robot"] = getattr(options, "robot", None)
    flags["camera"] = getattr(options, "frame_camera", None)
    workcell_file = getattr(options, "workcell", None)

    config = load_config(RenderConfig, options.config, options.set, flags, render_values(options.preset))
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

    require(not options.from_bop, "--from-bop cuts views for a pose encoder. Leave out --observation pixels.")
    require(not options.from_replicator, "--from-replicator has no preview with pixels. `render` writes plain images.")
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
    if options.from_replicator:
        require(config.mesh, "--from-replicator needs the part's --mesh, or --observation pixels.")
    else:
        require(not options.label, "--label names a class of --from-replicator. Give that too, or leave it out.")
    assets = load_assets(config)
    say(assets.describe())
    return assets


def _create_backend(options: Namespace, config: RenderConfig, assets: Assets, out: str | None = None) -> Backend:
    if options.from_bop:
        from perception.render.backends.bop_scenes import bop_scenes

        return bop_scenes(options.from_bop, assets.mesh.part, config)
    if options.from_replicator:
        from perception.render.backends.basic_writer import basic_writer_frames

        return basic_writer_frames(options.from_replicator, options.label, assets.mesh.part, config)
    return choose_backend(options.backend, config, shared.backend_options(options), out)
