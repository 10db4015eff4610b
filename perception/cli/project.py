"""demo, run, report, init and doctor."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perception.cli import options as shared
from perception.console import say
from perception.errors import require
from perception.pipeline.presets import (
    PRESETS,
    SEVERAL_PARTS_DECODER_WIDTH,
    SMALL,
    choose_preset,
    gpu_gigabytes,
    run_values,
)

if TYPE_CHECKING:
    from perception.pipeline.config import RunConfig
    from perception.report.schema import RunMetrics

_PILES = {"prob": 0.7, "min_elevation_deg": 50}  # With several copies. In the other renders they lie apart.


def _run_config(options: Namespace) -> "RunConfig":
    from perception.formats.configs import load_config, load_values, merged
    from perception.pipeline.config import RunConfig

    flags = {
        name: getattr(options, name, None) for name in ("real", "camera", "minutes", "task", "observation", "preset")
    }
    render = shared.part_flags(options)
    if getattr(options, "instances", None):
        render["scene"] = {"part": {"instances": [1, options.instances]}}
    flags["render"] = render
    if options.robot:
        flags["policy"] = {"workcell": {"robot": str(options.robot)}}
    values = load_values(options.config, options.set, flags)
    reads_pixels = values.get("observation") == "pixels"
    defaults: dict[str, Any] = {}
    if options.is_demo:
        from perception.pipeline.demo import demo_defaults

        is_built_in_reach = options.task in (None, "reach") and not options.robot and not options.workcell
        defaults = demo_defaults(options.out, options.minutes is not None, is_built_in_reach, reads_pixels)
    if (getattr(options, "instances", None) or 1) > 1:
        defaults["render"] = {"scene": {"bin": _PILES}}
    defaults = defaults | {"policy": shared.workcell_values(options)}
    config = load_config(RunConfig, options.config, options.set, flags, defaults)
    preset = config.preset if "preset" in values else _default_preset(options, config)
    defaults = merged(defaults, run_values(preset, reads_pixels))
    if config.render.more_meshes and not _was_begun_with_another_decoder(options.out):
        defaults = merged(defaults, {"fit": {"model": {"network": {"width": SEVERAL_PARTS_DECODER_WIDTH}}}})
    return load_config(RunConfig, options.config, options.set, flags, defaults)


def _was_begun_with_another_decoder(out: Path | None) -> bool:
    from perception.formats.configs import load_config
    from perception.pipeline.config import RunConfig
    from perception.pipeline.folder import CONFIG_FILE

    if out is None or not (out / CONFIG_FILE).is_file():
        return False
    return load_config(RunConfig, out / CONFIG_FILE).decoder_width != SEVERAL_PARTS_DECODER_WIDTH


def _default_preset(options: Namespace, config: "RunConfig") -> str:
    """A run that is begun keeps its own. Counts that are fixed in advance say nothing of the time that there is."""
    from perception.formats.configs import read_yaml
    from perception.pipeline.folder import CONFIG_FILE

    if options.out and (options.out / CONFIG_FILE).is_file():
        stored = read_yaml(options.out / CONFIG_FILE).get("preset")
        return stored if stored in list(PRESETS) else SMALL
    if config.counts.steps:
        return SMALL
    gigabytes = gpu_gigabytes()
    preset = choose_preset(config.minutes, gigabytes)
    if gigabytes:
        say(f"Picked --preset {preset}, for {config.minutes:g} minutes on a GPU with {gigabytes:.0f} GB.")
    return preset


def _run(options: Namespace) -> None:
    config = _run_config(options)
    if options.print_config:
        from perception.formats.configs import to_yaml
        from perception.pipeline.stage_configs import printable_settings

        print(to_yaml(printable_settings(config)), end="")
        return
    if not options.is_demo:
        for flag, value in (("--mesh", config.render.mesh), ("--real", config.real), ("--out", options.out)):
            require(value, f"{flag} is missing. A run needs --mesh, --real, --camera and --out; `demo` needs none.")
    from perception.pipeline.run import run_pipeline

    metrics = run_pipeline(
        config, options.out, options.started, options.is_demo, options.backend, shared.backend_options(options)
    )
    _print_results(options.out, metrics)
    models = "encoder.onnx and policy.onnx are" if "policy" in metrics else "encoder.onnx is"
    print(f"{models} in {options.out}. Open {options.out / 'report.html'}.")


def _print_results(run: Path, metrics: "RunMetrics") -> None:
    from perception.report.page import verdict_on
    from perception.report.text import describe_run

    verdict = verdict_on(run, metrics)
    next_steps = [f"- {step}" for step in verdict.steps]
    print("", *describe_run(metrics), "", verdict.headline, *next_steps, sep="\n")


def _report(options: Namespace) -> None:
    from perception.pipeline.review import review_run

    metrics = review_run(
        options.run, options.scene, options.object_id, options.deployment, options.features, options.sweep
    )
    _print_results(options.run, metrics)
    print(f"Open {options.run / 'report.html'}.")


def _init(options: Namespace) -> None:
    from perception.formats.configs import copy_shipped_configs

    for path, written in copy_shipped_configs(options.folder / "configs"):
        print(f"{'Wrote' if written else 'Kept '} {path}")


def _doctor(_: Namespace) -> None:
    from perception.pipeline.doctor import check_machine

    findings = check_machine()
    rows = [[finding.state, finding.name, finding.detail] for finding in findings]
    print("\n".join(shared.aligned(rows)))
    sys.exit(1 if any(finding.state == "FAIL" for finding in findings) else 0)


def _add_pipeline_options(parser: ArgumentParser, is_demo: bool) -> None:
    parser.set_defaults(is_demo=is_demo)
    parser.add_argument("--task", help="the policy to train: reach, lift, place, module:Class or none (default: reach)")
    parser.add_argument(
        "--observation",
        choices=["pose", "pixels"],
        help="a pose encoder, or a visuomotor encoder of whole frames (default: pose)",
    )
    shared.add_preset(parser, "the size of model and data (default: from the GPU and --minutes)")
    shared.add_backend(parser)
    shared.add_isaac(parser)
    shared.add_workcell(parser)
    shared.add_config(parser)


def _add_demo(commands: shared.Subcommands) -> None:
    demo = shared.add_command(commands, "demo", "Run the whole pipeline on a built-in part, in simulation", _run)
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), help="(default: %(default)s)")
    demo.add_argument("--minutes", type=float, help="time to spend (default: as long as enough training takes)")
    demo.add_argument("--seed", type=int, help="(default: 0)")
    _add_pipeline_options(demo, is_demo=True)


def _add_run(commands: shared.Subcommands) -> None:
    run = shared.add_command(commands, "run", "Run the whole pipeline on your part, or resume it", _run)
    shared.add_part(run, "required")
    run.add_argument(
        "--instances", type=shared.at_least(1), metavar="N", help="the most copies of a part in an image (default: 1)"
    )
    run.add_argument("--real", type=Path, metavar="DIR", help="unlabelled photos from the robot's camera (required)")
    run.add_argument("--camera", type=Path, help="their intrinsics, as BOP's camera.json (required)")
    run.add_argument("--out", type=Path, metavar="RUN", help="the folder to write (required)")
    run.add_argument("--minutes", type=float, help="time to spend (default: 30)")
    _add_pipeline_options(run, is_demo=False)


def _add_report(commands: shared.Subcommands) -> None:
    report = shared.add_command(commands, "report", "Add real results to a finished run's report.html", _report)
    report.add_argument("run", type=Path, metavar="RUN")
    report.add_argument(
        "--scene", type=Path, help="to score the encoder on: a BOP scene, or for pixels a labels.csv folder"
    )
    report.add_argument("--object-id", type=int, help="the part's id in that scene (default: the encoder's)")
    report.add_argument(
        "--deployment", type=Path, nargs="+", default=[], metavar="DIR", help="from `deploy` (default: RUN/deploy/*)"
    )
    report.add_argument("--features", help="measure the photos' gap again with these, as `gap` does: inception for FID")
    report.add_argument("--sweep", action="store_true", help="also sweep a pixel policy's dynamics, which is slow")


def add_commands(commands: shared.Subcommands) -> None:
    _add_demo(commands)
    _add_run(commands)
    _add_report(commands)
    init = shared.add_command(commands, "init", "Write editable configs; files that exist are kept", _init)
    init.add_argument("folder", type=Path, nargs="?", default=Path(), metavar="DIR")
    shared.add_command(commands, "doctor", "Say what this machine can run, and what is missing", _doctor)
