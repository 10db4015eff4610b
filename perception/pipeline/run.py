"""Runs the stages in order. Each leaves its result in the run's folder, and is skipped if that is there."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from perception import __version__
from perception.adapt.choice import BEST, CHOICE
from perception.adapt.guard import Diverged
from perception.adapt.photos import list_photos
from perception.console import clock, say
from perception.errors import require
from perception.evaluate.episodes import score_policy
from perception.evaluate.report import write_report
from perception.evaluate.scene import score_scene
from perception.export.checkpoint import export_checkpoint
from perception.formats.cameras import states_size, write_camera
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import differences, load_config, plain, write_yaml
from perception.formats.files import check_version, locked, read_json, visible_entries, write_json
from perception.machine import cores
from perception.pipeline import stages
from perception.pipeline.budget import GAP_IMAGES, Budget, Pacer, probe
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import RunFolder
from perception.policy.train import prepare_cell, train_policy
from perception.render.job import render_dataset
from perception.render.studio import load_assets
from perception.robot.cell import DEFAULT_CAMERA, Cell
from perception.robot.planning import plan_cell
from perception.robot.viewing import for_cell
from perception.runtime.onnx_encoder import load_locator
from perception.scene.assets import Assets, describe

METRICS_VERSION = 1


def _absolute(config: RunConfig) -> RunConfig:
    """So that config.yaml works from any directory."""

    def resolve(path: Path | None) -> Path | None:
        return path and path.resolve()

    paths: dict[str, Any] = {name: resolve(getattr(config.render, name)) for name in ("mesh", "robot", "camera")}
    render = replace(config.render, more_meshes=tuple(path.resolve() for path in config.render.more_meshes), **paths)
    cell, policy = config.policy.get("cell"), config.policy
    if isinstance(cell, dict) and isinstance(cell.get("robot"), str):
        policy = policy | {"cell": cell | {"robot": str(Path(cell["robot"]).resolve())}}
    return replace(config, real=resolve(config.real), camera=resolve(config.camera), render=render, policy=policy)


def _check_inputs(run: RunFolder, assets: Assets) -> Cell:
    """Fails now on whatever would fail an hour in."""
    camera = DEFAULT_CAMERA
    if not run.simulated:
        camera = stages.own_camera(run)
        stages.own_photos(run, 50)
    policy = stages.policy_config(run)
    if run.config.task == "none":
        return plan_cell(policy.cell, policy.task, assets.mesh, camera, checks=False)
    return prepare_cell(policy, assets.mesh, camera)


def _with_stored_counts(run: RunFolder) -> RunFolder:
    path = run / "config.yaml"
    if not path.is_file():
        others = [entry for entry in visible_entries(run.root) if entry.name != "stand_in"]
        require(not others, f"{run.root} holds other files. Give an empty or new folder with --out.")
        return run
    stored = load_config(RunConfig, path)
    given = {name: count for name, count in asdict(run.config.counts).items() if count is not None}
    config = replace(run.config, counts=replace(stored.counts, **given))
    changes = differences(plain(stored), plain(config))
    changes += [
        f"{key} is new" for key in ("fit", "policy") if not changes and plain(stored)[key] != plain(config)[key]
    ]
    require(not changes, f"{run.root} was started with other settings: {'; '.join(changes)}. Choose another --out.")
    say(f"Resuming {run.root}.")
    return RunFolder(run.root, config)


class _Ledger:
    """metrics.json, written after every stage."""

    def __init__(self, path: Path, started: float) -> None:
        self._path, self._last = path, started
        self.values: dict[str, Any] = {"format_version": METRICS_VERSION, "seconds": {}}
        if path.is_file():
            self.values = read_json(path)
            check_version(path, self.values.get("format_version"), METRICS_VERSION)

    def stage(self, name: str, work: Callable[[], Any], *files: Path) -> None:
        """Does `work` unless its result, and its files, are there from before."""
        if name not in self.values["seconds"] or not all(path.is_file() for path in files):
            result = work()
            if isinstance(result, dict):
                self.values[name] = result
            self.values["seconds"][name] = round(time.monotonic() - self._last, 1)
            write_json(self._path, self.values)
        self._last = time.monotonic()


def _plan(run: RunFolder, assets: Assets, cell: Cell, end: float) -> tuple[RunFolder, Pacer | None]:
    if None not in asdict(run.config.counts).values():
        return run, None
    say("Measuring this machine's speed.")
    budget = Budget(run, probe(run, assets), cell, len(list_photos(run.photos)))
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
            write_yaml(run / "config.yaml", plain(replace(run.config, counts=replace(counts, steps=steps))))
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


def _execute(run: RunFolder, assets: Assets, ledger: _Ledger, pacer: Pacer | None) -> None:
    counts, encoder, policy = run.config.counts, run / "encoder.onnx", run / "policy.onnx"
    frames, photos, episodes = counts.frames, counts.photos, counts.episodes
    assert frames and photos and episodes
    checkpoint, policy_checkpoint = run / "encoder" / BEST, run / "policy/policy.ckpt"

    def learn() -> dict[str, Any]:
        return {"success_percent": read_checkpoint(train_policy(stages.policy_config(run)))["success"]}

    # Always run: it checks the shards, and that the mesh is still the one that they show.
    render_dataset(run.config.render, frames, run.dataset, assets=assets)
    ledger.stage("render", lambda: None)
    ledger.stage("training", lambda: _train_encoder(run, pacer), encoder if encoder.is_file() else checkpoint)
    ledger.stage("encoder_export", lambda: export_checkpoint(checkpoint, encoder), encoder)
    locator = load_locator(encoder)
    ledger.stage("photos", lambda: stages.examine_photos(run, locator, photos, GAP_IMAGES))
    if run.simulated:
        ledger.stage("stand_in_scene", lambda: score_scene(locator, run.stand_in_scene))
    if run.config.task != "none":
        ledger.stage("policy_training", learn, policy if policy.is_file() else policy_checkpoint)
        ledger.stage("policy_export", lambda: export_checkpoint(policy_checkpoint, policy), policy)
        pictures = run / "pictures/episodes"
        ledger.stage("policy", lambda: score_policy(policy, None, episodes, run.config.render.seed, pictures, 3))


def run_pipeline(config: RunConfig, out: Path, started: float | None = None) -> dict[str, Any]:
    """Returns what metrics.json holds. `started` is the `time.monotonic()` from which the minutes count."""
    started = time.monotonic() if started is None else started
    run = RunFolder(out, _absolute(config))
    assets = load_assets(run.config.render)
    say(describe(*assets.part_meshes))
    cell = _check_inputs(run, assets)
    if (render := for_cell(run.config.render, cell)) != run.config.render:
        run, assets = RunFolder(out, replace(run.config, render=render)), load_assets(render)
    with locked(out):
        run = _with_stored_counts(run)
        if run.simulated and not run.camera.is_file():
            say("There are no real photos here: a simulated stand-in camera, with a held-out look, takes their place.")
            stages.take_stand_in_photos(run, cell)
        run, pacer = _plan(run, assets, cell, started + 60 * config.minutes)
        write_yaml(run / "config.yaml", plain(run.config))
        if not states_size(run.camera):
            write_camera(run / "camera.json", stages.own_camera(run))
        ledger = _Ledger(run / "metrics.json", started)
        ledger.values |= {"version": __version__, "cores": cores(), "part": describe(*assets.part_meshes)}
        ledger.stage("preparation", lambda: None)
        _execute(run, assets, ledger, pacer)
        write_report(out, ledger.values)
    say(f"Done in {clock(time.monotonic() - started)}, of {config.minutes:g} minutes.")
    return ledger.values
