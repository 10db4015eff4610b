"""Results as sentences and tables, for the terminal and the report.

Each `describe_*` function returns lines of text. Each `*_table` function returns rows, the first of them a header.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from perception.evaluate.results import (
    RENDERED_FRAMES,
    DeploymentComparison,
    DetectionScores,
    Distances,
    EpisodeScores,
    Gap,
    PixelReplayScores,
    PolicyScores,
    ReplayScores,
    RuntimeScores,
    SceneScores,
    Sweep,
)
from perception.evaluate.state_scores import StateScores
from perception.formats.migrations import current_key_path
from perception.report.schema import REAL_CAMERA, RunMetrics, TrainingSummary, has_labelled_scores

if TYPE_CHECKING:
    from perception.export.quantize import QuantizationCost
    from perception.robot.sysid.job import IdentificationResult

Table = list[list[str]]


def describe_run(metrics: RunMetrics) -> list[str]:
    """The main results of a finished run."""
    photos = metrics["photos"]
    has_real_photos = photos["source"] == REAL_CAMERA
    lines = []
    if not has_real_photos:
        lines.append("This run's photos are from a held-out simulated camera, and not from a real one.")
    lines += describe_training(metrics["training"])

    detections = (
        f"The encoder detects the part in {photos['found']} of {photos['count']} unlabelled photos "
        f"(median confidence {photos['median_confidence']:.2f})."
    )
    if has_real_photos and not has_labelled_scores(metrics):
        detections += " That is not a measure of accuracy."
    lines.append(detections)
    if "distance_scale" in photos:
        lines.append(_describe_scale_error(photos["distance_scale"]))

    if "labelled_scene" in metrics:
        lines.append(_scene_paragraph("On the labelled scene", metrics["labelled_scene"]))
    if "stand_in_scene" in metrics:
        lines.append(_scene_paragraph("On labelled frames of the held-out simulated camera", metrics["stand_in_scene"]))
    if "labelled_frames" in metrics:
        lines.append(_position_sentence("labelled photos", metrics["labelled_frames"]))
    if "held_out_frames" in metrics:
        lines.append(_position_sentence("frames of the held-out simulated camera", metrics["held_out_frames"]))
    if "policy" in metrics:
        lines += describe_policy(metrics["policy"])
    if "deployment" in metrics:
        lines += _describe_deployment(metrics["deployment"])
    return lines


def _describe_scale_error(scale: float) -> str:
    return (
        f"By the photos' depth, the real part is {abs(scale - 1):.1%} {'larger' if scale > 1 else 'smaller'} than its "
        "mesh, or the depth is that far off. Distances from colour alone are corrected to agree with the depth."
    )


def describe_training(training: TrainingSummary) -> list[str]:
    """Whether the encoder's training diverged, and what model selection found."""
    candidates = training["candidates"]
    first = candidates[0]
    last = candidates[-1]
    chosen = next(candidate for candidate in candidates if candidate["chosen"])
    lines = []
    if training["diverged"]:
        lines.append(f"The loss diverged at step {training['steps']:,}, and training stopped there.")
    if chosen is not last:
        fallback = "source-only control" if chosen["source_only"] else "weights"
        lines.append(
            f"Later training did harm (label-free score {last['score']:.2f} against {chosen['score']:.2f}), "
            f"so the run fell back to the {fallback} of step {chosen['step']:,}."
        )
    elif first["source_only"] and not last["source_only"]:
        lines.append(
            f"Label-free score: {last['score']:.2f}. It was {first['score']:.2f} at step {first['step']:,}, before "
            "adaptation began. Longer training raises it too, so the difference is not adaptation's gain."
        )
    elif last["score"] is not None:
        lines.append(f"Label-free score: {last['score']:.2f}.")
    return lines


def describe_scene(scores: SceneScores) -> list[str]:
    """An encoder's accuracy on a labelled scene. The first line can stand alone."""
    lines = [
        f"Found {scores['found']} of {scores['targets']} targets. Recall: ADD(-S) {scores['add_recall']:.1f}, "
        f"MSSD {scores['mssd_recall']:.1f}, MSPD {scores['mspd_recall']:.1f}. "
        f"Mask IoU ({scores['mask_kind']}) {scores['mask_iou']:.2f}.{_object_id_warning(scores.get('lies_on_object'))}"
    ]
    if scores.get("fitted_to_depth"):
        lines[0] += f" {scores['fitted_to_depth']} poses were fitted to depth."
    if "detection" in scores:
        lines.append(_describe_detection(scores["detection"]))
    if scores.get("foreground_iou") is not None:
        lines.append(f"It reported {scores['reported']} instances. Foreground IoU {scores['foreground_iou']:.2f}.")
    if scores["median_translation_m"] is not None:
        lines.append(
            f"Median errors of those found: {scores['median_rotation_deg']:.1f} degrees, "
            f"{scores['median_translation_m'] * 1000:.1f} mm."
        )
    return lines


def _describe_detection(scores: DetectionScores) -> str:
    text = f"COCO mAP: boxes {scores['box_map']:.1f}"
    if scores["mask_map"] is not None:
        text += f", masks {scores['mask_map']:.1f}"
    if scores["add_precision"] is not None:
        text += f". Of the reported poses, {scores['add_precision']:.0f}% are right by ADD(-S)"
    return f"{text}."


def _scene_paragraph(introduction: str, scores: SceneScores) -> str:
    text = " ".join(describe_scene(scores))
    return f"{introduction}: {text[0].lower()}{text[1:]}"


def _position_sentence(images: str, scores: StateScores) -> str:
    mean = scores["mean_position_error_m"]
    median = scores["median_position_error_m"]
    if mean is None or median is None:
        return f"None of the {images} shows the part."
    return (
        f"On {len(scores['position_errors_m'])} {images}, the part's position is off by {mean * 100:.1f} cm on "
        f"average (median {median * 100:.1f} cm)."
    )


def state_table(scores_by_title: Mapping[str, StateScores]) -> Table:
    """One row for each state label, with its mean error in each set of images, and that of a constant guess."""
    rows = [["Mean error, cm"]]
    for title in scores_by_title:
        rows[0] += [title, "A constant guess"]
    names = dict.fromkeys(name for scores in scores_by_title.values() for name in scores["labels"])
    for name in names:
        row = [name]
        for scores in scores_by_title.values():
            label = scores["labels"].get(name)
            row += [f"{label['mean_error'] * 100:.1f}", f"{label['constant_error'] * 100:.1f}"] if label else ["", ""]
        rows.append(row)
    return rows


def _object_id_warning(other_id: int | None) -> str:
    """A sentence to append if most estimates lie on another labelled object, or else an empty string."""
    if other_id is None:
        return ""
    return (
        f" Warning: most estimates lie on the scene's object {other_id}. "
        f"If that is the part, use --object-id {other_id}."
    )


def describe_policy(scores: PolicyScores) -> list[str]:
    """A policy's success in simulation, and its robustness sweep if the scores hold one."""
    conditions = "with the held-out simulated camera"
    if scores["randomized"]:
        conditions += " and randomized dynamics"
    success = _success_phrase(scores, scores["episodes"], "episodes")
    control_success = scores["with_other_episodes_frames"]["success_percent"]
    lines = [
        f"In {scores.get('simulator', 'simulation')}, {conditions}, {scores['task']} {scores['aim']} in {success}.",
        f"As a control, with frames from other episodes: {control_success:.0f}%.",
    ]
    if "in_mujoco" in scores:
        lines.append(_compare_simulators(scores))
    if "runtime" in scores:
        lines += _describe_runtime(scores["runtime"], scores["episodes"])
    if "sweep" in scores:
        lines += describe_sweep(scores["sweep"])
    return lines


def _compare_simulators(scores: PolicyScores) -> str:
    in_mujoco = scores["in_mujoco"]
    text = f"In MuJoCo, where it was trained: {_success_phrase(in_mujoco, scores['episodes'], 'episodes')}."
    if scores["interval_95"][1] < in_mujoco["interval_95"][0]:
        text += " The drop is more than chance, so the policy may rely on how MuJoCo models contacts or joints."
    return text


def _describe_runtime(scores: RuntimeScores, episodes: int) -> list[str]:
    return [
        f"Through the robot's runtime and safety filter: {_success_phrase(scores, episodes, 'episodes')}.",
        f"The arm was held still in {scores['held_percent']:.0f}% of the steps, and a limit changed the targets in "
        f"{scores['limited_percent']:.0f}%.",
        *(f"  In {count} episode(s): {message}" for message, count in scores["safety_stops"].items()),
    ]


def describe_sweep(sweep: Sweep) -> list[str]:
    """A sentence, and then an indented line for each parameter value that halves the policy's success."""
    failures = []
    for stored_name, curve in sweep["parameters"].items():
        name = current_key_path(stored_name, "ranges")
        if curve["breaks_below"] is not None:
            failures.append(f"  {name} down to {curve['breaks_below']:.3g}")
        if curve["breaks_above"] is not None:
            failures.append(f"  {name} up to {curve['breaks_above']:.3g}")
    source = "With the perception noise model in place of the camera"
    if sweep.get("sight") == RENDERED_FRAMES:
        source = f"In the sweep, which has only {sweep['episodes']} episodes a point"
    usual = f"{source}, it succeeds in {sweep['success_percent']:.0f}%"
    if not failures:
        return [f"{usual}. No single parameter halves that."]
    return [f"{usual}, and under half as often with:", *failures]


def describe_replay(scores: ReplayScores) -> list[str]:
    """A policy's success on real photos."""
    success = _success_phrase(scores, scores["photos"], "photos")
    return [
        f"With a simulated arm, {scores['task']} {scores['aim']} in {success}.",
        f"Without the table plane: {scores['without_table']['success_percent']:.0f}%. "
        f"As a control, with the photos shuffled: {scores['with_photos_shuffled']['success_percent']:.0f}%."
        f"{_object_id_warning(scores['lies_on_object'])}",
    ]


def describe_pixel_replay(scores: PixelReplayScores) -> list[str]:
    """A pixel policy's success on real photos."""
    success = _success_phrase(scores, scores["photos"], "photos")
    return [
        f"With a simulated arm drawn over the photos, {scores['task']} {scores['aim']} in {success}.",
        f"As a control, with the photos shuffled: {scores['with_photos_shuffled']['success_percent']:.0f}%.",
    ]


def _success_phrase(scores: EpisodeScores, count: int, noun: str) -> str:
    low, high = scores["interval_95"]
    return (
        f"{scores['success_percent']:.0f}% of {count} {noun} (95% interval {low:.0f} to {high:.0f}; "
        f"median distance from the goal {scores['median_distance_m'] * 1000:.0f} mm)"
    )


def _describe_deployment(deployment: DeploymentComparison) -> list[str]:
    if not deployment["judged"]:
        return []
    arm = "the simulated arm" if deployment["simulated"] else "your arm"
    low, high = deployment["interval_95"]
    return [
        f"Deployed on {arm}: {deployment['success_percent']:.0f}% of {deployment['judged']} attempts "
        f"(95% interval {low:.0f} to {high:.0f})."
    ]


def describe_identification(result: "IdentificationResult") -> list[str]:
    """How well the fitted servo model predicts the held-out log, and any warnings about the fit."""
    lines = [
        f"On {result['holdout']}, held out, the open-loop error is {result['holdout_rmse']:.3g} rad. "
        f"An ideal servo's is {result['ideal_servo_rmse']:.3g}."
    ]
    if result["residual"]:
        lines.append(f"That is with a residual network. Without it: {result['holdout_rmse_without_residual']:.3g}.")
    offsets = {joint: fitted["value"] for joint, fitted in result.get("joint_offsets", {}).items()}
    if any(offsets.values()):
        listed = ", ".join(f"{joint} {offset:+.3f}" for joint, offset in offsets.items() if offset)
        lines.append(
            f"Going by gravity, readings need these offsets, in rad: {listed}. `rig handeye` measures them better."
        )
    elif offsets:
        lines.append("Gravity shows no offset in any joint's zero.")
    if result["warnings"]:
        lines += [f"Warning: {warning}" for warning in result["warnings"]]
        lines.append("Logs with other speeds, steps and loads would help: see --signals.")
    return lines


def servo_table(result: "IdentificationResult") -> Table:
    """One row for each fitted parameter of each joint, under the parameter's current name."""
    rows = [["Joint", "Parameter", "Value", "95% interval"]]
    for joint, parameters in result["joints"].items():
        for stored_name, fitted in parameters.items():
            name = current_key_path(stored_name, "servo")
            low, high = fitted["interval_95"]
            rows.append([joint, name, f"{fitted['value']:.4g}", f"{low:.3g} to {high:.3g}"])
    return rows


def describe_quantization(cost: "QuantizationCost") -> list[str]:
    """How an 8-bit encoder compares with the float one."""
    lines = [
        f"Of {cost['held_out_photos']} held-out photos it detects the part in {cost['found_after']}, and the float "
        f"encoder in {cost['found_before']}. It runs at {cost['speed_ratio']:.1f} times the speed on this machine."
    ]
    if cost["median_shift_m"] is not None:
        shift_mm = cost["median_shift_m"] * 1000
        lines.append(f"Their poses differ by {shift_mm:.1f} mm and {cost['median_turn_deg']:.1f} degrees, as medians.")
    return lines


def gap_table(gap: Gap) -> Table:
    """Three rows: A against B with all images, the same at the noise floor's sample size, and the noise floor."""

    def row(title: str, distances: Distances) -> list[str]:
        values = (distances["frechet"], distances["kid"], distances["mmd"], distances["mmd_p_value"])
        return [title, *(f"{value:.4g}" for value in values)]

    sample_size = gap["floor"]["n"]
    return [
        ["", "Fréchet" if gap["fid"] is None else "FID", "KID", "MMD", "p"],
        row(f"A against B, {gap['n_a']} and {gap['n_b']} images", gap),
        row(f"A against B, {sample_size} each", gap["matched"]),
        row(f"B against B, {sample_size} each (noise floor)", gap["floor"]),
    ]


def adaptation_table(gaps: Mapping[str, Gap]) -> Table:
    """One row for each of the gaps "before" adaptation, if there is one, and "after" it."""
    rows = [["", "Fréchet", "Its noise floor", "KID", "MMD", "p", "Reality-gap index"]]
    for stage, gap in gaps.items():
        title = f"{stage.capitalize()} adaptation" if len(gaps) > 1 else "The encoder"
        matched = gap["matched"]
        values = [
            matched["frechet"],
            gap["floor"]["frechet"],
            matched["kid"],
            matched["mmd"],
            matched["mmd_p_value"],
            gap["reality_gap_index"],
        ]
        rows.append([title, *("none" if value is None else f"{value:.3g}" for value in values)])
    return rows
