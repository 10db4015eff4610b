"""`report`: a finished run's report again, with what has been measured since."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.evaluate.paired_rollouts import compare_with_paired_rollouts
from perception.evaluate.scene import score_scene
from perception.formats.configs import load_config
from perception.formats.files import locked
from perception.formats.outcomes import OUTCOMES
from perception.pipeline import stages
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import RunFolder
from perception.pipeline.run_state import RunState
from perception.pipeline.unlabelled_evaluation import evaluate_unlabelled
from perception.report.page import write_report
from perception.report.transfer import compare_results
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator


def _outcome_files(run: RunFolder, folders: Sequence[Path]) -> list[Path]:
    given = [it / OUTCOMES if it.is_dir() else it for it in folders]
    for path in given:
        require(path.is_file(), f"{path} does not exist. Give a folder that `sim2real deploy` wrote.")
    return list(dict.fromkeys(it.resolve() for it in given)) or sorted(run.root.glob(f"deploy/*/{OUTCOMES}"))


def _score_stand_in(run: RunFolder, estimator: PoseEstimator) -> dict[str, Any]:
    """A run on real photos has no simulated score of its own to compare with."""
    rng = np.random.default_rng([run.config.render.seed, 6])
    stages.render_held_out_scene(run, stages.own_stage(run, rng), rng)
    return score_scene(estimator, run.held_out_scene)


def review_run(
    folder: Path, scene: Path | None, object_id: int | None, deployments: Sequence[Path], features: str | None
) -> dict[str, Any]:
    """Returns what metrics.json then holds. A scene's scores are kept from one call to the next."""
    require((folder / "metrics.json").is_file(), f"{folder} holds no run. Give the --out of `sim2real run` or `demo`.")
    with locked(folder):
        run = RunFolder(folder, load_config(RunConfig, folder / "config.yaml"))
        state, files = RunState(run / "metrics.json", time.monotonic()), _outcome_files(run, deployments)
        known, has_policy = state.values, run.config.task != "none"
        require(
            ("policy" if has_policy else "photos") in known,
            f"{folder} is not finished. Give its `run` command again to resume it.",
        )
        require(has_policy or not deployments, f"{folder} has no policy. Leave --deployment out.")
        estimator = load_pose_estimator(run / "encoder.onnx")
        if scene:
            state.note("labelled_scene", score_scene(estimator, scene, object_id=object_id) | {"scene": str(scene)})
            if "stand_in_scene" not in known and estimator.input_spec.inputs == "rgb" and not estimator.reports_all:
                state.note("stand_in_scene", _score_stand_in(run, estimator))
        if features or ("poses" not in known["photos"] and run.photos.exists() and run.dataset.is_dir()):
            state.note("photos", evaluate_unlabelled(run, estimator, features))
        if has_policy and "sweep" not in known:
            state.note("sweep", stages.sweep(run))
        if has_policy and files:
            picture = run.pictures / "twins.png"
            state.note(
                "deployment", compare_with_paired_rollouts(run / "policy.onnx", files, run.config.render.seed, picture)
            )
        state.note("transfer", compare_results(known))
        write_report(folder, known)
    return known
