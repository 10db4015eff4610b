"""How far to trust a run, and what to do next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from perception.data.photos import ENOUGH_PHOTOS

Metrics = Mapping[str, Any]
Level = Literal["good", "unproven", "weak", "bad"]
_FOUND, _CONFIDENCE, _MSPD, _SUCCESS = (0.7, 0.3), 0.4, (60, 30), (80, 40)  # Below which it is weak, and bad.
_FEW_STEPS, _FEW_ATTEMPTS = 1500, 10


class _Fault(NamedTuple):
    serious: bool
    finding: str
    remedy: str


@dataclass(frozen=True)
class Verdict:
    level: Level
    headline: str
    findings: list[str]
    steps: list[str]
    """Commands are between backticks."""


def _more_training(metrics: Metrics) -> str:
    steps = metrics["training"]["steps"]
    if steps < _FEW_STEPS:
        return f"Run again with more `--minutes`: the encoder had only {steps:,} steps."
    return "Add photos like the least confident and the least covered ones, and run again with more `--minutes`."


def _encoder_faults(metrics: Metrics) -> Iterator[_Fault]:
    photos, training, scene = metrics["photos"], metrics["training"], metrics.get("labelled_scene")
    share = photos["found"] / photos["count"]
    if training["diverged"]:
        yield _Fault(
            False, "Training diverged, and stopped early.", "Run again with a lower `fit.model.learning_rate`."
        )
    if share < _FOUND[0]:
        yield _Fault(
            share < _FOUND[1],
            f"The encoder finds the part in only {photos['found']} of {photos['count']} photos.",
            "Check that those photos show the part, and with `sim2real preview` that the renders look like it.",
        )
    if share < _FOUND[0] or photos["median_confidence"] < _CONFIDENCE:
        finding = f"The encoder is unsure: its median confidence is {photos['median_confidence']:.2f}."
        yield _Fault(False, finding, _more_training(metrics))
    if scene and (other := scene.get("lies_on_object")) is not None:
        yield _Fault(
            True,
            f"On the labelled scene the poses lie on object {other}, and were scored against another.",
            f"If object {other} is your part, give `sim2real report` the scene again with `--object-id {other}`.",
        )
    elif scene and scene["mspd_recall"] < _MSPD[0]:
        yield _Fault(
            scene["mspd_recall"] < _MSPD[1],
            f"On the labelled scene the poses are poor: MSPD recall is {scene['mspd_recall']:.0f}.",
            f"Check the part's size and the camera file. {_more_training(metrics)}",
        )


def _policy_faults(metrics: Metrics) -> Iterator[_Fault]:
    policy, arm = metrics.get("policy"), metrics.get("deployment", {})
    if not policy:
        return
    if (success := policy["success_percent"]) < _SUCCESS[0]:
        unrendered = metrics.get("sweep", {}).get("success_percent", 0)
        remedy = "Run again with more `--minutes`, and look at where the report's episodes go wrong."
        yield _Fault(
            success < _SUCCESS[1],
            f"In simulation the policy succeeds in only {success:.0f}% of episodes.",
            _more_training(metrics) if unrendered >= _SUCCESS[0] else remedy,
        )
    if arm.get("success_percent", 100) < _SUCCESS[0]:
        which = "simulated arm" if arm["simulated"] else "arm"
        yield _Fault(
            arm["interval_95"][1] < _SUCCESS[0] and arm["success_percent"] < _SUCCESS[1],
            f"On the {which} it succeeded in {arm['success_percent']:.0f}% of {arm['judged']} attempts.",
            "Check the hand-eye calibration with a ruler, measure `deploy --camera-delay`, and train on with the "
            "servos that `sim2real identify` fits.",
        )


def _missing_evidence(metrics: Metrics, run: str) -> Iterator[str]:
    arm = metrics.get("deployment", {})
    if metrics["photos"]["source"] != "camera":
        yield "Try your own part: `sim2real run --mesh part.ply --real photos --camera camera.json --out runs/part`."
        return
    if "labelled_scene" not in metrics:
        yield "Look at the outlines in the report: they should lie on the part."
        yield f"For the accuracy, `sim2real rig label` a scene, and then `sim2real report {run} --scene SCENE`."
    if "policy" in metrics and (arm.get("simulated", True) or arm["judged"] < _FEW_ATTEMPTS):
        yield (
            "Follow the first hardware run in docs/deploy.md up to its 20 attempts at full speed, "
            f"then `sim2real report {run}`."
        )


def _without_faults(metrics: Metrics) -> tuple[Level, str]:
    arm = metrics.get("deployment", {})
    if not arm.get("simulated", True) and arm["judged"] >= _FEW_ATTEMPTS:
        return "good", f"It works on your arm, in {arm['success_percent']:.0f}% of {arm['judged']} attempts."
    if metrics["photos"]["source"] != "camera":
        return "unproven", "It works in simulation. No photo here is from a real camera."
    if "labelled_scene" not in metrics:
        return "unproven", "Promising: the encoder finds the part in your photos. Its accuracy is not measured yet."
    if "policy" in metrics:
        return "unproven", "The encoder works on your labelled photos. The policy is not proven on a real arm yet."
    return "good", "The encoder works on your labelled photos. Check that its median error suits your task."


def judge(metrics: Metrics, run: str = "RUN") -> Verdict:
    faults = sorted([*_encoder_faults(metrics), *_policy_faults(metrics)], key=lambda it: not it.serious)
    level, headline = _without_faults(metrics)
    steps = list(dict.fromkeys(it.remedy for it in faults))
    if faults:
        level, start = ("bad", "Do not use this yet.") if faults[0].serious else ("weak", "It works only in part.")
        headline = f"{start} {faults[0].finding}"
        if metrics["photos"]["source"] == "camera" and metrics["photos"]["count"] < 2 * ENOUGH_PHOTOS:
            steps.append(f"It used only {metrics['photos']['count']} photos. Give about a hundred, and time for them.")
    steps += _missing_evidence(metrics, run) if level != "bad" else []
    return Verdict(level, headline, [it.finding for it in faults[1:]], steps)
