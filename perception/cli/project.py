"""demo, run, report, init and doctor."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from perception.cli import options as shared
from perception.errors import require

_DEMO_MINUTES = 13.0


def _run(options: Namespace) -> None:
    from perception.formats.configs import load_config
    from perception.pipeline.config import RunConfig

    flags = {name: getattr(options, name, None) for name in ("real", "camera", "minutes", "task")}
    defaults: dict[str, Any] = {}
    if options.is_demo:
        defaults = {"minutes": _DEMO_MINUTES, "fit": {"data": {"photos": {"pseudo_label_rounds": [0.3, 0.65]}}}}
        if options.minutes is None and options.task != "lift":
            defaults["counts"] = {"episodes": 100}
    flags["render"] = shared.part_flags(options)
    flags["policy"] = options.robot and {"workcell": {"robot": str(options.robot)}}
    defaults["policy"] = shared.workcell_values(options)
    config = load_config(RunConfig, options.config, options.set, flags, defaults)
    if shared.printed_config(options, config):
        return
    if not options.is_demo:
        for flag, value in (("--mesh", config.render.mesh), ("--real", config.real), ("--out", options.out)):
            require(value, f"{flag} is missing. A run needs --mesh, --real, --camera and --out; `demo` needs none.")
    from perception.pipeline.run import run_pipeline

    metrics = run_pipeline(config, options.out, options.started)
    models = "encoder.onnx and policy.onnx are" if "policy" in metrics else "encoder.onnx is"
    _conclude(options.out, metrics, f"{models} in {options.out}. ")


def _conclude(run: Path, metrics: dict[str, Any], lead: str = "") -> None:
    from perception.report.page import verdict_on
    from perception.report.text import describe_run

    verdict = verdict_on(run, metrics)
    print("", *describe_run(metrics), "", verdict.headline, *(f"- {step}" for step in verdict.steps), sep="\n")
    print(f"{lead}Open {run / 'report.html'}.")


def _report(options: Namespace) -> None:
    from perception.pipeline.review import review_run

    _conclude(
        options.run, review_run(options.run, options.scene, options.object_id, options.deployment, options.features)
    )


def _init(options: Namespace) -> None:
    from perception.formats.configs import copy_shipped_configs

    for path, written in copy_shipped_configs(options.folder / "configs"):
        print(f"{'Wrote' if written else 'Kept '} {path}")


def _doctor(_: Namespace) -> None:
    from perception.pipeline.doctor import examine

    findings = examine()
    print("\n".join(shared.aligned([[finding.state, finding.name, finding.detail] for finding in findings])))
    sys.exit(1 if any(finding.state == "FAIL" for finding in findings) else 0)


def add_commands(commands: Any) -> None:
    demo = shared.add_command(commands, "demo", "Run the whole pipeline on a built-in part, in simulation", _run)
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), help="(default: %(default)s)")
    demo.add_argument("--minutes", type=float, help=f"time to spend (default: {_DEMO_MINUTES:g})")
    demo.add_argument("--seed", type=int, help="(default: 0)")

    run = shared.add_command(commands, "run", "Run the whole pipeline on your part, or resume it", _run)
    shared.add_part(run, "required")
    run.add_argument("--real", type=Path, metavar="DIR", help="unlabelled photos from the robot's camera (required)")
    run.add_argument("--camera", type=Path, help="their intrinsics, as BOP's camera.json (required)")
    run.add_argument("--out", type=Path, metavar="RUN", help="the folder to write (required)")
    run.add_argument("--minutes", type=float, help="time to spend (default: 30)")
    for parser in (demo, run):
        parser.set_defaults(is_demo=parser is demo)
        parser.add_argument("--task", help="the policy to train: reach, lift or none (default: reach)")
        shared.add_workcell(parser)
        shared.add_config(parser)

    report = shared.add_command(commands, "report", "Add real results to a finished run's report.html", _report)
    report.add_argument("run", type=Path, metavar="RUN")
    report.add_argument("--scene", type=Path, help="a labelled BOP scene, to score the encoder on")
    report.add_argument("--object-id", type=int, help="the part's id in that scene (default: the encoder's)")
    report.add_argument(
        "--deployment", type=Path, nargs="+", default=[], metavar="DIR", help="from `deploy` (default: RUN/deploy/*)"
    )
    report.add_argument("--features", help="measure the photos' gap again with these, as `gap` does: inception for FID")

    init = shared.add_command(commands, "init", "Write editable configs; files that exist are kept", _init)
    init.add_argument("folder", type=Path, nargs="?", default=Path(), metavar="DIR")
    shared.add_command(commands, "doctor", "Say what this machine can run, and what is missing", _doctor)
