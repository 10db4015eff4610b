"""`run` and `demo`: checks the inputs, plans the counts, runs the stages and writes the report."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path

from perception import __version__
from perception.console import clock, say
from perception.data.photos import list_adaptation_photos
from perception.formats.cameras import CameraFile, write_camera
from perception.formats.configs import merged, to_stored, write_yaml
from perception.formats.files import locked
from perception.formats.photo_cameras import camera_for_photos
from perception.machine import cores
from perception.pipeline.budget import Budget
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import CONFIG_FILE, METRICS_FILE, RunFolder
from perception.pipeline.held_out import render_held_out_photos
from perception.pipeline.pacer import Pacer
from perception.pipeline.pixel_frames import dataset_backend, render_held_out_frames
from perception.pipeline.resume import warn_of_changed_inputs, with_earlier_defaults, with_stored_counts
from perception.pipeline.run_state import RunState
from perception.pipeline.speed_probe import measure_speeds
from perception.pipeline.stage_configs import policy_config, resolved_settings
from perception.pipeline.stages import run_stages
from perception.policy.train import prepare_workcell
from perception.render.backends import Backend
from perception.render.expected_time import is_long_job, say_expected_times
from perception.render.frame_generator import load_assets
from perception.render.registry import BackendOptions, choose_backend, other_usable_backends
from perception.report.page import write_report
from perception.report.schema import RunMetrics
from perception.robot.envs.layout import lay_out_workcell, with_distortion
from perception.robot.envs.view_ranges import for_workcell
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.scene.assets import Assets

_PHOTOS_TO_CHECK = 50


def run_pipeline(
    config: RunConfig,
    out: Path,
    started: float | None = None,
    always_probe: bool = False,
    backend_name: str = "warp",
    backend_options: BackendOptions | None = None,
) -> RunMetrics:
    """Runs the pipeline in the folder `out`, or resumes it there.

    Args:
        config: Counts that it leaves open are planned to fill its minutes.
        out: A new folder, or one that was begun with the same config.
        started: The `time.monotonic()` from which the minutes count. By default, now.
        always_probe: Say how long a new run will take, even if every count is given.
        backend_name: What draws the encoder's dataset, as `--backend` takes it.
        backend_options: Where the back ends find their tools.
    """
    if started is None:
        started = time.monotonic()
    run = with_earlier_defaults(RunFolder(out, _with_absolute_paths(config)))
    resolved_settings(run)  # A wrong key of `fit` or `policy` is reported before any work.
    assets = load_assets(run.config.render)
    description = assets.describe()
    say(description)
    workcell = _check_inputs(run, assets)
    render_config = run.config.render if config.reads_pixels else for_workcell(run.config.render, workcell)
    if render_config != run.config.render:
        run = RunFolder(out, replace(run.config, render=render_config))
        assets = load_assets(render_config)
    backend_options = backend_options or BackendOptions()
    backend = choose_backend(backend_name, run.config.render, backend_options, run.dataset)

    with locked(out):
        run = with_stored_counts(run)
        if run.simulated and not run.camera.is_file():
            say("There are no real photos here: a held-out simulated camera takes their place.")
            render_photos = render_held_out_frames if config.reads_pixels else render_held_out_photos
            render_photos(run, workcell)
        pacer = None
        has_open_counts = None in asdict(run.config.counts).values()
        if has_open_counts or (always_probe and not (run / CONFIG_FILE).is_file()):
            run, pacer = _plan(run, assets, workcell, backend, started)
        if not (run / CONFIG_FILE).is_file():
            _say_render_times(run, assets, workcell, backend, backend_options)
        write_yaml(run / CONFIG_FILE, to_stored(run.config))
        camera_file = CameraFile(run.camera)
        camera = camera_for_photos(camera_file, list_adaptation_photos(run.photos))
        if camera_file.size is None:
            write_camera(run / "camera.json", camera)

        state = RunState(run / METRICS_FILE, started)
        state.metrics.update({"version": __version__, "cores": cores(), "part": description})
        state.metrics["observation"] = config.observation
        warn_of_changed_inputs(run, camera, state)
        if not state.is_done("preparation"):
            state.finish("preparation")
        run_stages(run, assets, workcell, state, pacer, backend)
        write_report(out, state.metrics)
    allowed = f", of {config.minutes:g} minutes" if pacer else ""
    say(f"Done in {clock(time.monotonic() - started)}{allowed}.")
    return state.metrics


def _absolute(path: Path | None) -> Path | None:
    return path.resolve() if path else None


def _with_absolute_paths(config: RunConfig) -> RunConfig:
    """So that the stored config.yaml works from any directory."""
    render = replace(
        config.render,
        mesh=_absolute(config.render.mesh),
        more_meshes=tuple(path.resolve() for path in config.render.more_meshes),
        clutter_meshes=tuple(path.resolve() for path in config.render.clutter_meshes),
        robot=_absolute(config.render.robot),
        camera=_absolute(config.render.camera),
        replicator=config.render.replicator.with_absolute_paths(),
    )
    policy = config.policy
    workcell = policy.get("workcell")
    if isinstance(workcell, dict) and isinstance(workcell.get("robot"), str):
        policy = merged(policy, {"workcell": {"robot": str(Path(workcell["robot"]).resolve())}})
    return replace(config, real=_absolute(config.real), camera=_absolute(config.camera), render=render, policy=policy)


def _check_inputs(run: RunFolder, assets: Assets) -> Workcell:
    """Fails now on photos or a workcell that would fail an hour in. Returns the workcell."""
    camera = DEFAULT_CAMERA
    if not run.simulated:
        camera = run.read_camera()
        run.read_photos(_PHOTOS_TO_CHECK)
    policy = policy_config(run)
    if run.config.has_policy:
        workcell = prepare_workcell(policy, assets.mesh, camera)
    else:
        workcell = lay_out_workcell(policy.workcell, policy.task, assets.mesh, camera, checks=False)
    return with_distortion(workcell, camera) if run.config.reads_pixels else workcell


def _say_render_times(
    run: RunFolder, assets: Assets, workcell: Workcell, chosen: Backend, options: BackendOptions
) -> None:
    config = run.config.render
    frames = run.config.counts.frames or 0
    if is_long_job(frames, config, assets):
        backends = [chosen, *other_usable_backends(chosen, config, options)]
        say_expected_times(frames, [dataset_backend(run, workcell, backend) for backend in backends], config, assets)


def _plan(
    run: RunFolder, assets: Assets, workcell: Workcell, backend: Backend, started: float
) -> tuple[RunFolder, Pacer | None]:
    """The run with every count set, and a pacer if the training steps were planned and not given."""
    say("Measuring this machine's speed.")
    budget = Budget(
        run, measure_speeds(run, assets, workcell, backend), workcell, len(list_adaptation_photos(run.photos))
    )
    seconds_used = time.monotonic() - started
    counts = budget.plan(60 * run.config.minutes - seconds_used)
    expected_minutes = math.ceil((seconds_used + budget.total(counts)) / 60)
    say(
        f"Plan: {counts.frames:,} renders, {counts.steps:,} training steps, {counts.photos} photos. "
        f"On this machine that takes about {expected_minutes} minutes."
    )
    planned = RunFolder(run.root, replace(run.config, counts=counts))
    if run.config.counts.steps:
        return planned, None
    if not budget.is_enough(counts):
        needed_minutes = math.ceil((seconds_used + budget.seconds_for_enough()) / 60)
        say(
            f"Warning: {run.config.minutes:g} minutes are too few for a useful model on this machine. The encoder "
            f"needs at least {budget.min_useful_steps:,} steps. Stop now, and give --minutes {needed_minutes} or "
            "more, with a new --out."
        )
    return planned, budget.pacer(counts, deadline=started + 60 * run.config.minutes)
