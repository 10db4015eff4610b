"""How far to trust a finished run, and what to do next."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from perception.data.photos import ENOUGH_PHOTOS
from perception.report.schema import REAL_CAMERA, RunMetrics, has_labelled_scores, is_pixel_run

Level = Literal["good", "unproven", "weak", "bad"]

# Below the first threshold of each pair a run is weak, and below the second it is bad.
_WEAK_DETECTION_RATE = 0.7
_BAD_DETECTION_RATE = 0.3
_WEAK_MSPD_RECALL = 60
_BAD_MSPD_RECALL = 30
_WEAK_SUCCESS_PERCENT = 80
_BAD_SUCCESS_PERCENT = 40

# A visuomotor encoder is weak or bad above these errors of the part's position, in metres.
_WEAK_POSITION_ERROR = 0.03
_BAD_POSITION_ERROR = 0.06

_WEAK_MEDIAN_CONFIDENCE = 0.4
_WEAK_LABEL_FREE_SCORE = 0.4
_MAX_CONTROL_SUCCESS_PERCENT = 50  # Above it, a pixel policy's success does not show that it uses its camera.
_FEW_TRAINING_STEPS = 1500  # With fewer, more training is the first thing to try.
_MIN_ATTEMPTS = 10  # With a known outcome on a real arm, before a policy counts as proven.


@dataclass(frozen=True)
class Verdict:
    level: Level
    headline: str
    """It includes the most serious problem, if there is one."""
    findings: list[str]
    """The other problems."""
    steps: list[str]
    """What to do next, in order. Commands are between backticks."""


class _Problem(NamedTuple):
    finding: str
    remedy: str
    serious: bool = False
    """Whether it makes the run bad, and not only weak."""


def judge(metrics: RunMetrics, run: str = "RUN") -> Verdict:
    """`run` is the run's folder, as it should appear in suggested commands."""
    problems = [*_encoder_problems(metrics), *_policy_problems(metrics)]
    if is_pixel_run(metrics):
        problems += _pixel_problems(metrics)
    if not problems:
        level, headline = _what_is_proven(metrics)
        return Verdict(level, headline, [], _missing_evidence(metrics, run))

    worst, *others = sorted(problems, key=lambda problem: not problem.serious)
    findings = [problem.finding for problem in others]
    steps = list(dict.fromkeys(problem.remedy for problem in (worst, *others)))
    photo_count = metrics["photos"]["count"]
    if _has_real_photos(metrics) and photo_count < 2 * ENOUGH_PHOTOS:
        steps.append(f"It used only {photo_count} photos. Give about a hundred, and time for them.")

    if worst.serious:
        return Verdict("bad", f"Do not use this yet. {worst.finding}", findings, steps)
    steps += _missing_evidence(metrics, run)
    return Verdict("weak", f"It works only in part. {worst.finding}", findings, steps)


def _has_real_photos(metrics: RunMetrics) -> bool:
    return metrics["photos"]["source"] == REAL_CAMERA


def _is_tested_on_a_real_arm(metrics: RunMetrics) -> bool:
    deployment = metrics.get("deployment")
    if deployment is None or deployment["simulated"]:
        return False
    return deployment["judged"] >= _MIN_ATTEMPTS


def _remedy_for_a_weak_encoder(metrics: RunMetrics) -> str:
    steps = metrics["training"]["steps"]
    if steps < _FEW_TRAINING_STEPS:
        return f"Run again with more `--minutes`: the encoder had only {steps:,} steps."
    return "Add photos like the least confident and the least covered ones, and run again with more `--minutes`."


def _encoder_problems(metrics: RunMetrics) -> Iterator[_Problem]:
    if metrics["training"]["diverged"]:
        yield _Problem("Training diverged, and stopped early.", "Run again with a lower `fit.model.learning_rate`.")

    photos = metrics["photos"]
    detection_rate = photos["found"] / photos["count"]
    if detection_rate < _WEAK_DETECTION_RATE:
        pictures = "in the report" if is_pixel_run(metrics) else "with `sim2real preview`"
        yield _Problem(
            f"The encoder detects the part in only {photos['found']} of {photos['count']} photos.",
            f"Check that those photos show the part, and {pictures} that the renders look like it.",
            serious=detection_rate < _BAD_DETECTION_RATE,
        )
    if detection_rate < _WEAK_DETECTION_RATE or photos["median_confidence"] < _WEAK_MEDIAN_CONFIDENCE:
        yield _Problem(
            f"The encoder is unsure: its median confidence is {photos['median_confidence']:.2f}.",
            _remedy_for_a_weak_encoder(metrics),
        )

    scene = metrics.get("labelled_scene")
    if scene is None:
        return
    other_id = scene.get("lies_on_object")
    if other_id is not None:
        yield _Problem(
            f"On the labelled scene the poses lie on object {other_id}, and were scored against another.",
            f"If object {other_id} is your part, give `sim2real report` the scene again with `--object-id {other_id}`.",
            serious=True,
        )
    elif scene["mspd_recall"] < _WEAK_MSPD_RECALL:
        yield _Problem(
            f"On the labelled scene the poses are poor: MSPD recall is {scene['mspd_recall']:.0f}.",
            f"Check the part's size and the camera file. {_remedy_for_a_weak_encoder(metrics)}",
            serious=scene["mspd_recall"] < _BAD_MSPD_RECALL,
        )


def _policy_problems(metrics: RunMetrics) -> Iterator[_Problem]:
    if "policy" not in metrics:
        return
    success = metrics["policy"]["success_percent"]
    if success < _WEAK_SUCCESS_PERCENT:
        # The sweep renders nothing. If the policy does well there, the encoder is what fails.
        if "sweep" in metrics and metrics["sweep"]["success_percent"] >= _WEAK_SUCCESS_PERCENT:
            remedy = _remedy_for_a_weak_encoder(metrics)
        else:
            remedy = "Run again with more `--minutes`, and look at where the report's episodes go wrong."
        yield _Problem(
            f"In simulation the policy succeeds in only {success:.0f}% of episodes.",
            remedy,
            serious=success < _BAD_SUCCESS_PERCENT,
        )

    deployment = metrics.get("deployment")
    if deployment is None or "success_percent" not in deployment:
        return
    deployed_success = deployment["success_percent"]
    if deployed_success < _WEAK_SUCCESS_PERCENT:
        arm = "simulated arm" if deployment["simulated"] else "arm"
        # A few failed attempts can be chance, so the whole confidence interval must be low.
        _, highest_plausible_success = deployment["interval_95"]
        first_check = "the hand-eye calibration with a ruler"
        if is_pixel_run(metrics):
            first_check = "that the camera is where the policy was trained with it"
        yield _Problem(
            f"On the {arm} it succeeded in {deployed_success:.0f}% of {deployment['judged']} attempts.",
            f"Check {first_check}, measure `deploy --camera-delay`, and continue training with "
            "the servo model that `sim2real identify` fits.",
            serious=deployed_success < _BAD_SUCCESS_PERCENT and highest_plausible_success < _WEAK_SUCCESS_PERCENT,
        )


def _pixel_problems(metrics: RunMetrics) -> Iterator[_Problem]:
    more_training = _remedy_for_a_weak_encoder(metrics)
    score = next(candidate["score"] for candidate in metrics["training"]["candidates"] if candidate["chosen"])
    if score is not None and score < _WEAK_LABEL_FREE_SCORE:
        yield _Problem(f"The estimates in the photos are unsteady: the label-free score is {score:.2f}.", more_training)

    # Labelled photos count for more than a simulated camera, among whose clutter a few misses decide the mean.
    is_labelled = "labelled_frames" in metrics
    if is_labelled:
        error = metrics["labelled_frames"]["mean_position_error_m"]
        subject = "On the labelled photos the mean"
        remedy = f"Check the camera's mount and the table's height in the workcell file. {more_training}"
    else:
        error = metrics["held_out_frames"]["median_position_error_m"]
        subject = "On the held-out simulated camera the median"
        remedy = more_training
    if error is not None and error > _WEAK_POSITION_ERROR:
        yield _Problem(
            f"{subject} error of the part's position is {error * 100:.1f} cm.",
            remedy,
            serious=error > _BAD_POSITION_ERROR and (is_labelled or not _has_real_photos(metrics)),
        )

    if "policy" in metrics:
        control_success = metrics["policy"]["with_other_episodes_frames"]["success_percent"]
        if control_success > _MAX_CONTROL_SUCCESS_PERCENT:
            yield _Problem(
                f"With another episode's frames the policy still succeeds in {control_success:.0f}%, so its success "
                "does not show that it sees the part.",
                "Make `workcell.region` as large as the area in which the part will really lie, and run again.",
            )


def _missing_evidence(metrics: RunMetrics, run: str) -> list[str]:
    """The steps that would measure what has not been measured yet."""
    if not _has_real_photos(metrics):
        inputs = "--mesh part.ply --real photos --camera camera.json"
        if is_pixel_run(metrics):
            inputs = f"--observation pixels {inputs} --workcell workcell.yaml"
        return [f"Try your own part: `sim2real run {inputs} --out runs/part`."]
    steps = []
    if is_pixel_run(metrics) and not has_labelled_scores(metrics):
        steps.append("Look at the keypoints in the report: they should lie on the part.")
        steps.append(
            "For the accuracy, measure the part's position in some new photos, write it in a labels.csv beside them, "
            f"and then `sim2real report {run} --scene FOLDER`."
        )
    elif not has_labelled_scores(metrics):
        steps.append("Look at the outlines in the report: they should lie on the part.")
        steps.append(f"For the accuracy, `sim2real rig label` a scene, and then `sim2real report {run} --scene SCENE`.")
    if "policy" in metrics and not _is_tested_on_a_real_arm(metrics):
        steps.append(
            "Follow the first hardware run in docs/guides/deployment.md up to its 20 attempts at full speed, "
            f"then `sim2real report {run}`."
        )
    return steps


def _what_is_proven(metrics: RunMetrics) -> tuple[Level, str]:
    """The level and the headline of a run that has no problems."""
    if _is_tested_on_a_real_arm(metrics):
        deployment = metrics["deployment"]
        success = deployment["success_percent"]
        return "good", f"It works on your arm, in {success:.0f}% of {deployment['judged']} attempts."
    if not _has_real_photos(metrics):
        return "unproven", "It works in simulation. No photo here is from a real camera."
    if not has_labelled_scores(metrics):
        return "unproven", "Promising: the encoder detects the part in your photos. Its accuracy is not measured yet."
    if "policy" in metrics:
        return "unproven", "The encoder works on your labelled photos. The policy is not proven on a real arm yet."
    return "good", "The encoder works on your labelled photos. Check that its median error suits your task."
