"""Results in plain words, for the terminal and the report."""

from typing import Any


def _wrong_id(scores: dict[str, Any]) -> str:
    if (other := scores.get("lies_on_object")) is None:
        return ""
    return f" Warning: most estimates lie on the scene's object {other}. If that is the part, use --object-id {other}."


def describe_scene(scores: dict[str, Any]) -> list[str]:
    lines = [
        f"Found {scores['found']} of {scores['targets']} targets. Recall: ADD(-S) {scores['add_recall']:.1f}, "
        f"MSSD {scores['mssd_recall']:.1f}, MSPD {scores['mspd_recall']:.1f}. "
        f"Mask IoU ({scores['mask_kind']}) {scores['mask_iou']:.2f}.{_wrong_id(scores)}"
    ]
    if scores.get("foreground_iou") is not None:
        lines.append(f"It reported {scores['reported']} instances. Foreground IoU {scores['foreground_iou']:.2f}.")
    if scores["found"]:
        lines.append(
            f"Median errors of those found: {scores['median_rotation_deg']:.1f} degrees, "
            f"{scores['median_translation_m'] * 1000:.1f} mm."
        )
    return lines


def _share(scores: dict[str, Any], count: int, of: str) -> str:
    low, high = scores["interval_95"]
    return (
        f"{scores['success_percent']:.0f}% of {count} {of} (95% interval {low:.0f} to {high:.0f}; "
        f"median miss {scores['median_distance_m'] * 1000:.0f} mm)"
    )


def breaking_points(sweep: dict[str, Any]) -> list[str]:
    points = [
        f"{name} {words} to {curve[key]:.3g}"
        for name, curve in sweep["parameters"].items()
        for key, words in (("breaks_below", "down"), ("breaks_above", "up"))
        if curve[key] is not None
    ]
    start = f"Through the encoder's measured errors it succeeds in {sweep['success_percent']:.0f}%"
    return (
        [f"{start}, and half as often with:", *(f"  {it}" for it in points)]
        if points
        else [f"{start}. No one parameter halves that."]
    )


def describe_policy(scores: dict[str, Any]) -> list[str]:
    dynamics = " and with randomized dynamics" * scores.get("randomized", False)
    aim = scores.get("aim") or f"ends within {scores['tolerance_m'] * 100:g} cm"
    return [
        f"In simulation, through the stand-in camera{dynamics}, "
        f"{scores['task']} {aim} in {_share(scores, scores['episodes'], 'episodes')}.",
        f"With frames from other episodes: {scores['with_other_episodes_frames']['success_percent']:.0f}%.",
        *(breaking_points(scores["sweep"]) if "sweep" in scores else []),
    ]


def describe_replay(scores: dict[str, Any]) -> list[str]:
    return [
        f"With a simulated arm, {scores['task']} {scores['aim']} in {_share(scores, scores['photos'], 'photos')}.",
        f"Without the table plane: {scores['without_table']['success_percent']:.0f}%. "
        f"With the photos shuffled: {scores['with_photos_shuffled']['success_percent']:.0f}%.{_wrong_id(scores)}",
    ]


def servo_table(found: dict[str, Any]) -> list[list[str]]:
    return [["Joint", "Parameter", "Value", "95% interval"]] + [
        [joint, key, f"{it['value']:.4g}", "{:.3g} to {:.3g}".format(*it["interval_95"])]
        for joint, parameters in found["joints"].items()
        for key, it in parameters.items()
    ]


def describe_identification(found: dict[str, Any]) -> list[str]:
    lines = [
        f"On {found['holdout']}, held out, the open-loop error is {found['holdout_rmse']:.3g} rad. "
        f"An ideal servo's is {found['ideal_servo_rmse']:.3g}."
    ]
    if found["residual"]:
        lines.append(f"That is with a residual network. Without it: {found['holdout_rmse_without_residual']:.3g}.")
    advice = ["Logs with other speeds, steps and loads would help: see --signals."] * bool(found["warnings"])
    return lines + [f"Warning: {warning}" for warning in found["warnings"]] + advice


def gap_table(gap: dict[str, Any]) -> list[list[str]]:
    """A header and three rows."""
    rows = [["", "FID" if gap["fid"] is not None else "Fréchet", "KID", "MMD", "p"]]
    each = gap["floor"]["n"]
    for title, values in (
        (f"A against B, {gap['n_a']} and {gap['n_b']} images", gap),
        (f"A against B, {each} each", gap["matched"]),
        (f"B against B, {each} each (the floor)", gap["floor"]),
    ):
        rows.append([title, *(f"{values[key]:.4g}" for key in ("frechet", "kid", "mmd", "mmd_p_value"))])
    return rows


def adaptation_table(stages: dict[str, Any]) -> list[list[str]]:
    """From the gaps `before` adaptation, if there is one, and `after` it."""
    rows = [["", "Fréchet", "Its floor", "KID", "MMD", "p", "Reality-gap index"]]
    for stage, gap in stages.items():
        matched, title = gap["matched"], f"{stage.capitalize()} adaptation" if len(stages) > 1 else "The encoder"
        figures = [
            matched["frechet"],
            gap["floor"]["frechet"],
            *(matched[key] for key in ("kid", "mmd", "mmd_p_value")),
        ]
        rows.append([title, *("none" if it is None else f"{it:.3g}" for it in [*figures, gap["reality_gap_index"]])])
    return rows


def describe_training(training: dict[str, Any]) -> list[str]:
    first, last = training["candidates"][0], training["candidates"][-1]
    chosen = next(candidate for candidate in training["candidates"] if candidate["chosen"])
    lines = [f"The loss diverged at step {training['steps']:,}, and training stopped there."] * training["diverged"]
    if chosen is not last:
        which = "source-only control" if chosen["source_only"] else "weights"
        lines.append(
            f"Later training did harm (label-free score {last['score']:.2f} against {chosen['score']:.2f}), "
            f"so the run fell back to the {which} of step {chosen['step']:,}."
        )
    elif first["source_only"] and not last["source_only"]:
        lines.append(
            f"Label-free score: {last['score']:.2f}, against {first['score']:.2f} for the source-only control "
            f"at step {first['step']:,}."
        )
    return lines


def describe_run(metrics: dict[str, Any]) -> list[str]:
    photos = metrics["photos"]
    simulated = photos["source"] != "camera"
    lines = ["This run's photos are from a simulated stand-in, and not from a real camera."] * simulated
    lines += describe_training(metrics["training"])
    lines.append(
        f"The encoder reports the part in {photos['found']} of {photos['count']} unlabelled photos "
        f"(median confidence {photos['median_confidence']:.2f})."
    )
    if not simulated and "labelled_scene" not in metrics:
        lines[-1] += " That is not accuracy."
    for key, which in (("labelled_scene", "the labelled scene"), ("stand_in_scene", "labelled, simulated frames")):
        if key in metrics:
            first, *rest = describe_scene(metrics[key])
            lines.append(" ".join([f"On {which}: {first[0].lower()}{first[1:]}", *rest]))
    lines += describe_policy(metrics["policy"]) if "policy" in metrics else []
    if (arm := metrics.get("deployment")) and arm["judged"]:
        low, high = arm["interval_95"]
        lines.append(
            f"Deployed on {'the simulated' if arm['simulated'] else 'your'} arm: {arm['success_percent']:.0f}% of "
            f"{arm['judged']} attempts (95% interval {low:.0f} to {high:.0f})."
        )
    return lines


def describe_quantization(cost: dict[str, Any]) -> list[str]:
    lines = [
        f"Of {cost['held_out_photos']} held-out photos it finds the part in {cost['found_after']}, and the float "
        f"encoder in {cost['found_before']}. It locates at {cost['speed_ratio']:.1f} times the speed on this machine."
    ]
    if cost["median_shift_m"] is not None:
        shift, turn = cost["median_shift_m"] * 1000, cost["median_turn_deg"]
        lines.append(f"Their poses differ by {shift:.1f} mm and {turn:.1f} degrees, as medians.")
    return lines
