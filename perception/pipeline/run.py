"""Runs the stages in order. Each leaves its result in the run's folder, and is skipped if that is there."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from perception import __version__
from perception.console import clock, say
from perception.data.photos import list_photos
from perception.errors import require
from perception.evaluate.episodes import score_policy
from perception.evaluate.scene import score_scene
from perception.export.checkpoint import export_checkpoint
from perception.formats.cameras import states_size, write_camera
from perception.formats.checkpoints import is_intact
from perception.formats.configs import load_config, to_stored, write_yaml
from perception.formats.files import locked, read_json, set_aside, visible_entries
from perception.formats.models import DamagedModel, open_model
from perception.formats.settings import differences
from perception.machine import cores
from perception.pipeline import stages
from perception.pipeline.budget import Budget, Pacer, probe
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import RunFolder
from perception.pipeline.run_state import RunState
from perception.pipeline.unlabelled_evaluation import evaluate_unlabelled
from perception.policy.train import prepare_workcell
from perception.render.frame_generator import load_assets
from perception.render.job import render_dataset
from perception.report.page import write_report
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.view_ranges import for_workcell
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.scene.assets import Assets, describe
from perception.training.divergence import Diverged
from perception.training.selection import BEST, CHOICE

_OF_THE_ENCODER = "photos", "stand_in_scene", "labelled_scene"
_OF_THE_POLICY = "policy", "sweep", "deployment", "transfer"


def _absolute(config: RunConfig) -> RunConfig:
    """So that config.yaml works from any directory."""

    def resolve(path: Path | None) -> Path | None:
        return path and path.resolve()

    paths: dict[str, Any] = {name: resolve(getattr(config.render, name)) for name in ("mesh", "robot", "camera")}
    render = replace(config.render, more_meshes=tuple(path.resolve() for path in config.render.more_meshes), **paths)
    workcell, policy = config.policy.get("workcell"), config.policy
    if isinstance(workcell, dict) and isinstance(workcell.get("robot"), str):
        policy = policy | {"workcell": workcell | {"robot": str(Path(workcell["robot"]).resolve())}}
    return replace(config, real=resolve(config.real), camera=resolve(config.camera), render=render, policy=policy)


def _check_inputs(run: RunFolder, assets: Assets) -> Workcell:
    """Fails now on whatever would fail an hour in."""
    camera = DEFAULT_CAMERA
    if not run.simulated:
        camera = stages.own_camera(run)
        stages.own_photos(run, 50)
    policy = stages.policy_config(run)
    if run.config.task == "none":
        return lay_out_workcell(policy.workcell, policy.task, assets.mesh, camera, checks=False)
    return prepare_workcell(policy, assets.mesh, camera)


def _with_stored_counts(run: RunFolder) -> RunFolder:
    path = run / "config.yaml"
    if not path.is_file():
        others = [entry for entry in visible_entries(run.root) if entry.name != "stand_in"]
        require(not others, f"{run.root} holds other files. Give an empty or new folder with --out.")
        return run
    stored = load_config(RunConfig, path)
    given = {name: count for name, count in asdict(run.config.counts).items() if count is not None}
    config = replace(run.config, counts=replace(stored.counts, **given))
    changes = differences(to_stored(stored), to_stored(config))
    changes += [
        f"{key} is new" for key in ("fit", "policy") if not changes and to_stored(stored)[key] != to_stored(config)[key]
    ]
    require(not changes, f"{run.root} was started with other settings: {'; '.join(changes)}. Choose another --out.")
    say(f"Resuming {run.root}.")
    return RunFolder(run.root, config)


def _plan(run: RunFolder, assets: Assets, workcell: Workcell, end: float) -> tuple[RunFolder, Pacer | None]:
    if None not in asdict(run.config.counts).values():
        return run, None
    say("Measuring this machine's speed.")
    budget = Budget(run, probe(run, assets), workcell, len(list_photos(run.photos)))
    counts = budget.plan(end - time.monotonic())
    say(f"Plan: {counts.frames:,} renders, {counts.steps:,} training steps, {counts.photos} photos.")
    pacer = None if run.config.counts.steps else budget.pacer(counts, end)
    return RunFolder(run.root, replace(run.config, counts=counts)), pacer


def _train_encoder(run: RunFolder, pacer: Pacer | None) -> dict[str, Any]:
    counts, folder = run.config.counts, run / "encoder"
    assert counts.steps and counts.photos
    steps, pacers = counts.steps, [pacer] if pacer else []
    diverged = False
    try:
        stages.fit_encoder(run, run.dataset, folder, steps, counts.photos, pacers)
        if pacer and pacer.revised_steps:
            steps = pacer.revised_steps
            say(f"At the pace so far, there is time for {steps:,} steps.")
            write_yaml(run / "config.yaml", to_stored(replace(run.config, counts=replace(counts, steps=steps))))
            stages.fit_encoder(run, run.dataset, folder, steps, counts.photos, pacers)
    except Diverged as error:
        say(str(error))
        diverged = True
    candidates = read_json(folder / CHOICE)["candidates"]
    done = candidates[-1]["step"]
    if done < steps and not diverged:
        say(f"Training stopped at step {done:,} of {steps:,}, to end on time.")
    counted = {"frames": counts.frames, "steps": done, "planned_steps": steps}
    return counted | {"diverged": diverged, "candidates": candidates}


def _set_aside_damaged(*models: Path) -> None:
    for path in filter(Path.is_file, models):
        try:
            open_model(path)
        except DamagedModel:
            say(f"{path} is damaged, and will be exported again.")
            set_aside(path)


def _lost(model: Path, checkpoint: Path) -> bool:
    return not (model.is_file() or (checkpoint.is_file() and is_intact(checkpoint)))


def _export(state: RunState, name: str, checkpoint: Path, model: Path, just_trained: bool) -> None:
    """The file marks the stage as done, since a kill can come between writing it and noting it in the ledger."""
    due = just_trained or not model.is_file()
    state.stage(name, lambda: due and export_checkpoint(checkpoint, model), again=due)


def _notice_new_inputs(run: RunFolder, state: RunState) -> None:
    """The config names the photos and the camera, and says nothing of what is in them."""
    paths = list_photos(run.photos)
    now = {"camera": to_stored(stages.own_camera(run)), "photos": len(paths)}
    now["photo_bytes"] = sum(path.stat().st_size for path in paths)
    if changes := differences(state.values.setdefault("inputs", now), now):
        say(f"Since the run began: {'; '.join(changes)}. Finished stages are not redone for that: use another --out.")


def _execute(run: RunFolder, assets: Assets, state: RunState, pacer: Pacer | None) -> None:
    counts, encoder, policy = run.config.counts, run / "encoder.onnx", run / "policy.onnx"
    frames, episodes = counts.frames, counts.episodes
    assert frames and episodes
    checkpoint, learnt = run / "encoder" / BEST, run / "policy/policy.ckpt"

    # Always run: it checks the shards, and that the mesh is still the one that they show.
    render_dataset(run.config.render, frames, run.dataset, assets=assets)
    state.stage("render", lambda: None)
    _set_aside_damaged(encoder, policy)
    trained = state.stage("training", lambda: _train_encoder(run, pacer), again=_lost(encoder, checkpoint))
    _export(state, "encoder_export", checkpoint, encoder, trained)
    estimator = load_pose_estimator(encoder)
    if state.has_changed(encoder):
        say(f"{encoder} is another than before, so the later stages are done again.")
        state.forget(*_OF_THE_ENCODER, *_OF_THE_POLICY)
        set_aside(policy)
        set_aside(learnt.parent)
    state.stage("photos", lambda: evaluate_unlabelled(run, estimator))
    if run.simulated:
        state.stage("stand_in_scene", lambda: score_scene(estimator, run.held_out_scene))
    if run.config.task != "none":
        trained = state.stage("policy_training", lambda: stages.train_own_policy(run), again=_lost(policy, learnt))
        _export(state, "policy_export", learnt, policy, trained)
        if state.has_changed(policy):
            state.forget(*_OF_THE_POLICY)
        pictures = run.pictures / "episodes"
        state.stage("policy", lambda: score_policy(policy, None, episodes, run.config.render.seed, pictures, 3))
        state.stage("sweep", lambda: stages.sweep(run))


def run_pipeline(config: RunConfig, out: Path, started: float | None = None) -> dict[str, Any]:
    """Returns what metrics.json holds. `started` is the `time.monotonic()` from which the minutes count."""
    started = time.monotonic() if started is None else started
    run = RunFolder(out, _absolute(config))
    assets = load_assets(run.config.render)
    say(describe(*assets.part_meshes))
    workcell = _check_inputs(run, assets)
    if (render := for_workcell(run.config.render, workcell)) != run.config.render:
        run, assets = RunFolder(out, replace(run.config, render=render)), load_assets(render)
    with locked(out):
        run = _with_stored_counts(run)
        if run.simulated and not run.camera.is_file():
            say("There are no real photos here: a simulated stand-in camera, with a held-out look, takes their place.")
            stages.render_held_out_photos(run, workcell)
        run, pacer = _plan(run, assets, workcell, started + 60 * config.minutes)
        write_yaml(run / "config.yaml", to_stored(run.config))
        if not states_size(run.camera):
            write_camera(run / "camera.json", stages.own_camera(run))
        state = RunState(run / "metrics.json", started)
        state.values |= {"version": __version__, "cores": cores(), "part": describe(*assets.part_meshes)}
        _notice_new_inputs(run, state)
        state.stage("preparation", lambda: None)
        _execute(run, assets, state, pacer)
        write_report(out, state.values)
    say(f"Done in {clock(time.monotonic() - started)}, of {config.minutes:g} minutes.")
    return state.values
