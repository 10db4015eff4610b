"""A run's stages in order. Each leaves its result in the run's folder, and is skipped if that is there."""

from dataclasses import replace
from pathlib import Path

from perception.console import say
from perception.evaluate.episodes import score_policy
from perception.evaluate.pixel_episodes import score_pixel_policy
from perception.evaluate.results import Sweep
from perception.evaluate.scene import score_scene
from perception.evaluate.state_scores import score_states
from perception.evaluate.sweep import MAX_PIXEL_SWEEP_EPISODES, sweep_policy
from perception.export.checkpoint import export_checkpoint
from perception.formats.checkpoints import is_intact
from perception.formats.configs import to_stored, write_yaml
from perception.formats.files import set_aside
from perception.formats.models import DamagedModel, open_model
from perception.pipeline.budget import sweep_episodes
from perception.pipeline.folder import CONFIG_FILE, RunFolder
from perception.pipeline.pacer import Pacer
from perception.pipeline.pixel_evaluation import evaluate_frames
from perception.pipeline.pixel_frames import render_held_out_dataset, run_task
from perception.pipeline.run_state import RunState
from perception.pipeline.stage_configs import fit_config, policy_config
from perception.pipeline.unlabelled_evaluation import evaluate_unlabelled
from perception.policy.train import CHECKPOINT_NAME, train_policy
from perception.render.backends import Backend
from perception.render.job import render_dataset
from perception.report.schema import TrainingSummary, UnlabelledEvaluation
from perception.robot.envs.pixel_dataset import render_workcell_dataset
from perception.robot.model.workcell import Workcell
from perception.runtime import load_pose_estimator
from perception.scene.assets import Assets
from perception.training.fit import fit

_RESULTS_OF_THE_ENCODER = ("photos", "stand_in_scene", "labelled_scene", "held_out_frames", "labelled_frames")
_RESULTS_OF_THE_POLICY = ("policy", "sweep", "deployment", "transfer")
_PICTURED_EPISODES = 3


def run_stages(
    run: RunFolder, assets: Assets, workcell: Workcell, state: RunState, pacer: Pacer | None, backend: Backend
) -> None:
    """The run's counts must all be set. `backend` draws the encoder's dataset, and Warp everything else."""
    _render(run, assets, workcell, state, backend)
    _set_aside_if_damaged(run.encoder_onnx)
    _set_aside_if_damaged(run.policy_onnx)
    _make_encoder(run, state, pacer)
    _score_encoder(run, workcell, state)
    if run.config.has_policy:
        _make_policy(run, workcell, state)
        _score_policy(run, state)


def sweep_dynamics(run: RunFolder) -> Sweep:
    episodes = sweep_episodes(run.config.counts.episodes or 0)
    if run.config.reads_pixels:
        episodes = min(run.config.counts.episodes or episodes, MAX_PIXEL_SWEEP_EPISODES)
    return sweep_policy(run.policy_onnx, episodes, run.seed, run.pictures / "sweep.png")


def evaluate_photos(run: RunFolder, features: str | None = None) -> UnlabelledEvaluation:
    """What can be measured of the run's encoder without labels. `features` is as `gap` takes it."""
    if run.config.reads_pixels:
        return evaluate_frames(run, features)
    return evaluate_unlabelled(run, load_pose_estimator(run.encoder_onnx), features)


def _render(run: RunFolder, assets: Assets, workcell: Workcell, state: RunState, backend: Backend) -> None:
    """Also called on a finished dataset, since it checks the shards, and that they show this mesh."""
    frames = run.config.counts.frames
    assert frames
    if run.config.reads_pixels:
        render_workcell_dataset(run.config.render, frames, run.dataset, workcell, run_task(run), backend=backend)
    else:
        render_dataset(run.config.render, frames, run.dataset, assets=assets, backend=backend)
    if not state.is_done("render"):
        state.finish("render")


def _make_encoder(run: RunFolder, state: RunState, pacer: Pacer | None) -> None:
    checkpoint = run.encoder_checkpoint
    needs_training = not state.is_done("training") or _is_lost(run.encoder_onnx, checkpoint)
    if run.config.reads_pixels and run.config.has_policy and not run.policy_onnx.is_file():
        needs_training = needs_training or not _is_usable(checkpoint)  # The policy trains on it, not on the ONNX file.
    if needs_training:
        state.metrics["training"] = _train_encoder(run, pacer)
        state.finish("training")
    _export(state, "encoder_export", checkpoint, run.encoder_onnx, needs_training)


def _train_encoder(run: RunFolder, pacer: Pacer | None) -> TrainingSummary:
    callbacks = [pacer] if pacer else []
    result = fit(fit_config(run), callbacks)
    if pacer and pacer.revised_steps and not result.diverged:
        say(f"At the pace so far, there is time for {pacer.revised_steps:,} steps.")
        counts = replace(run.config.counts, steps=pacer.revised_steps)
        run = RunFolder(run.root, replace(run.config, counts=counts))
        write_yaml(run / CONFIG_FILE, to_stored(run.config))
        result = fit(fit_config(run), callbacks)
    counts = run.config.counts
    assert counts.frames and counts.steps
    if result.divergence_message:
        say(result.divergence_message)
    elif result.steps < counts.steps:
        say(f"Training stopped at step {result.steps:,} of {counts.steps:,}, to end on time.")
    return {
        "frames": counts.frames,
        "steps": result.steps,
        "planned_steps": counts.steps,
        "diverged": result.diverged,
        "candidates": result.candidates,
    }


def _score_encoder(run: RunFolder, workcell: Workcell, state: RunState) -> None:
    if state.has_changed(run.encoder_onnx):
        say(f"{run.encoder_onnx} has been replaced, so the later stages are done again.")
        state.forget(*_RESULTS_OF_THE_ENCODER, *_RESULTS_OF_THE_POLICY)
        set_aside(run.policy_onnx)
        set_aside(run / "policy")
    if not state.is_done("photos"):
        state.metrics["photos"] = evaluate_photos(run)
        state.finish("photos")
    if run.config.reads_pixels:
        if not state.is_done("held_out_frames"):
            render_held_out_dataset(run, workcell)
            state.metrics["held_out_frames"] = score_states(run.encoder_onnx, run.held_out_dataset)
            state.finish("held_out_frames")
    elif run.simulated and not state.is_done("stand_in_scene"):
        state.metrics["stand_in_scene"] = score_scene(load_pose_estimator(run.encoder_onnx), run.held_out_scene)
        state.finish("stand_in_scene")


def _make_policy(run: RunFolder, workcell: Workcell, state: RunState) -> None:
    checkpoint = run / "policy" / CHECKPOINT_NAME
    needs_training = not state.is_done("policy_training") or _is_lost(run.policy_onnx, checkpoint)
    if needs_training:
        result = train_policy(policy_config(run), workcell)
        state.metrics["policy_training"] = {
            "success_percent": result.success_percent,
            "earlier_success": result.earlier_success,
        }
        state.finish("policy_training")
    _export(state, "policy_export", checkpoint, run.policy_onnx, needs_training)


def _score_policy(run: RunFolder, state: RunState) -> None:
    if state.has_changed(run.policy_onnx):
        state.forget(*_RESULTS_OF_THE_POLICY)
    if not state.is_done("policy"):
        episodes = run.config.counts.episodes
        assert episodes
        pictures = run.pictures / "episodes"
        if run.config.reads_pixels:
            scores = score_pixel_policy(run.policy_onnx, episodes, run.seed, pictures, _PICTURED_EPISODES)
        else:
            scores = score_policy(run.policy_onnx, None, episodes, run.seed, pictures, _PICTURED_EPISODES)
        state.metrics["policy"] = scores
        state.finish("policy")
    # A pixel policy's sweep renders every episode, so it waits for `report --sweep`.
    if not state.is_done("sweep") and not run.config.reads_pixels:
        state.metrics["sweep"] = sweep_dynamics(run)
        state.finish("sweep")


def _export(state: RunState, stage: str, checkpoint: Path, model: Path, just_trained: bool) -> None:
    """The ONNX file itself shows whether to export, since a kill can come between writing it and saving the state."""
    needs_export = just_trained or not model.is_file()
    if needs_export:
        export_checkpoint(checkpoint, model)
    if needs_export or not state.is_done(stage):
        state.finish(stage)


def _is_lost(model: Path, checkpoint: Path) -> bool:
    """Whether there is neither an ONNX file, nor a checkpoint to export it from."""
    return not model.is_file() and not _is_usable(checkpoint)


def _is_usable(checkpoint: Path) -> bool:
    return checkpoint.is_file() and is_intact(checkpoint)


def _set_aside_if_damaged(model: Path) -> None:
    if not model.is_file():
        return
    try:
        open_model(model)
    except DamagedModel:
        say(f"{model} is damaged, and will be exported again.")
        set_aside(model)
