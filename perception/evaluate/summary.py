"""Results in plain words, for the terminal and the report."""

from typing import Any


def describe_scene(scores: dict[str, Any]) -> list[str]:
    lines = [
        f"Found {scores['found']} of {scores['targets']} targets. Recall: ADD(-S) {scores['add_recall']:.1f}, "
        f"MSSD {scores['mssd_recall']:.1f}, MSPD {scores['mspd_recall']:.1f}. "
        f"Mask IoU ({scores['mask_kind']}) {scores['mask_iou']:.2f}."
    ]
    if scores.get("foreground_iou") is not None:
        lines.append(f"It reported {scores['reported']} instances. Foreground IoU {scores['foreground_iou']:.2f}.")
    if scores["found"]:
        lines.append(
            f"Median errors of those found: {scores['median_rotation_deg']:.1f} degrees, "
            f"{scores['median_translation_m'] * 1000:.1f} mm."
        )
    return lines


def describe_policy(scores: dict[str, Any]) -> list[str]:
    low, high = scores["interval_95"]
    return [
        f"In simulation, through the stand-in camera, {scores['task']} ends within "
        f"{scores['tolerance_m'] * 100:g} cm in "
        f"{scores['success_percent']:.0f}% of {scores['episodes']} episodes (95% interval {low:.0f} to {high:.0f}; "
        f"median {scores['median_distance_m'] * 1000:.0f} mm).",
        f"With frames from other episodes: {scores['with_other_episodes_frames']['success_percent']:.0f}%.",
    ]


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
    simulated = "stand_in_scene" in metrics
    lines = ["The camera in this run is a simulated stand-in. No figure here is from real photos."] * simulated
    lines += describe_training(metrics["training"])
    lines.append(
        f"The encoder reports the part in {photos['found']} of {photos['count']} unlabelled photos "
        f"(median confidence {photos['median_confidence']:.2f})."
    )
    if simulated:
        first, *rest = describe_scene(metrics["stand_in_scene"])
        lines += [f"On other, labelled stand-in frames: {first[0].lower()}{first[1:]}", *rest]
    else:
        lines.append("That is not accuracy: check the outlines in the report, or `sim2real evaluate` a labelled scene.")
    return lines + (describe_policy(metrics["policy"]) if "policy" in metrics else [])
