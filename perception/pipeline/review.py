"""`report`: writes a finished run's report again, with what has been measured since."""

import time
from collections.abc import Sequence
from pathlib import Path

from perception.errors import require
from perception.evaluate.paired_rollouts import compare_with_paired_rollouts
from perception.evaluate.scene import score_scene
from perception.evaluate.state_scores import score_states
from perception.formats.configs import load_config
from perception.formats.files import locked
from perception.formats.outcomes import OUTCOMES
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import CONFIG_FILE, METRICS_FILE, RunFolder
from perception.pipeline.held_out import render_held_out_scene
from perception.pipeline.run_state import RunState
from perception.pipeline.stages import evaluate_photos, sweep_dynamics
from perception.report.page import write_report
from perception.report.schema import RunMetrics
from perception.report.transfer import compare_results
from perception.runtime import load_pose_estimator


def review_run(
    folder: Path,
    scene: Path | None,
    object_id: int | None,
    deployments: Sequence[Path],
    features: str | None,
    sweep: bool = False,
) -> RunMetrics:
    """Adds to metrics.json, and returns its content. A scene's scores are kept from one call to the next.

    Args:
        folder: A finished run.
        scene: A labelled BOP scene to score the encoder on, in which the part has the id `object_id`.
            For a pixel run, a folder with a labels.csv.
        deployments: Folders that `deploy` wrote. By default, those in the run's folder.
        features: A network to measure the domain gap with again, as `gap` takes it.
        sweep: Whether to sweep the dynamics of a pixel policy. A pose policy's always are.
    """
    require((folder / METRICS_FILE).is_file(), f"{folder} holds no run. Give the --out of `sim2real run` or `demo`.")
    with locked(folder):
        run = RunFolder(folder, load_config(RunConfig, folder / CONFIG_FILE))
        state = RunState(run / METRICS_FILE, time.monotonic())
        metrics = state.metrics
        outcome_files = _outcome_files(run, deployments)
        last_result_of_encoder = "held_out_frames" if run.config.reads_pixels else "photos"
        last_result = "policy" if run.config.has_policy else last_result_of_encoder
        require(last_result in metrics, f"{folder} is not finished. Give its `run` command again to resume it.")
        require(run.config.has_policy or not deployments, f"{folder} has no policy. Leave --deployment out.")
        require(run.config.has_policy or not sweep, f"{folder} has no policy. Leave --sweep out.")

        if scene and run.config.reads_pixels:
            require(object_id is None, f"{folder} is a pixel run, whose labels have no ids. Leave --object-id out.")
            _add_labelled_frames(run, state, scene)
        elif scene:
            _add_labelled_scene(run, state, scene, object_id)
        # A run of an earlier release lacks the poses and the sweep.
        can_add_poses = "poses" not in metrics["photos"] and run.photos.exists() and run.dataset.is_dir()
        if features or can_add_poses:
            metrics["photos"] = evaluate_photos(run, features)
            state.save()
        if run.config.has_policy and "sweep" not in metrics and (sweep or not run.config.reads_pixels):
            metrics["sweep"] = sweep_dynamics(run)
            state.save()
        if run.config.has_policy and outcome_files:
            _add_deployment(run, state, outcome_files)

        state.forget("transfer")
        transfer = compare_results(metrics)
        if transfer:
            metrics["transfer"] = transfer
        state.save()
        write_report(folder, metrics)
    return metrics


def _outcome_files(run: RunFolder, deployments: Sequence[Path]) -> list[Path]:
    if not deployments:
        return sorted(run.root.glob(f"deploy/*/{OUTCOMES}"))
    files = [path / OUTCOMES if path.is_dir() else path for path in deployments]
    for path in files:
        require(path.is_file(), f"{path} does not exist. Give a folder that `sim2real deploy` wrote.")
    return list(dict.fromkeys(path.resolve() for path in files))


def _add_labelled_frames(run: RunFolder, state: RunState, folder: Path) -> None:
    scores = score_states(run.encoder_onnx, folder)
    require(
        scores["mean_position_error_m"] is not None,
        f"{folder} has no labels of the part's position. Its labels.csv needs part_x, part_y and part_z, in metres.",
    )
    state.metrics["labelled_frames"] = scores
    state.save()


def _add_labelled_scene(run: RunFolder, state: RunState, scene: Path, object_id: int | None) -> None:
    estimator = load_pose_estimator(run.encoder_onnx)
    scores = score_scene(estimator, scene, object_id=object_id)
    scores["scene"] = str(scene)
    state.metrics["labelled_scene"] = scores
    state.save()
    # A run on real photos has no simulated score to compare with yet.
    can_simulate = estimator.input_spec.inputs == "rgb" and not estimator.reports_all
    if can_simulate and "stand_in_scene" not in state.metrics:
        render_held_out_scene(run)
        state.metrics["stand_in_scene"] = score_scene(estimator, run.held_out_scene)
        state.save()


def _add_deployment(run: RunFolder, state: RunState, outcome_files: Sequence[Path]) -> None:
    comparison = compare_with_paired_rollouts(run.policy_onnx, outcome_files, run.seed, run.pictures / "twins.png")
    state.forget("deployment")
    if comparison:
        state.metrics["deployment"] = comparison
    state.save()
