"""Each step's result in plain words: its held-out error, and the views that are still missing."""

import math
from typing import Any

from perception.formats.calibrations import Calibration


def _missing(figures: dict[str, Any]) -> list[str]:
    wanted = figures["missing"]
    return ["Views that are still missing:", *(f"  {it}" for it in wanted)] if wanted else ["No view is missing."]


def describe_camera(figures: dict[str, Any]) -> list[str]:
    camera, error = figures["camera"], figures["held_out_px"]
    return [
        f"At {camera['width']}x{camera['height']} the focal length is {camera['fx']:.1f} pixels, give or take "
        f"{figures['focal_deviation']:.1%}, from {figures['views']} views. The held-out error is {error:.2f} pixels.",
        *["That is high. Check that the board is flat and sharp, and turn autofocus off."]
        * (error > camera["width"] / 800),
        *_missing(figures),
    ]


def describe_capture(figures: dict[str, Any]) -> list[str]:
    return [
        f"Added {figures['added']} photos, which makes {figures['photos']}, and passed over {figures['blurred']} "
        "blurred ones.",
        f"A frame that was left out differs from the nearest photo in {figures['held_out_change']:.0%} of the image.",
        *_missing(figures),
    ]


def describe_hand_eye(calibration: Calibration) -> list[str]:
    figures, (x, y, z) = calibration.quality, calibration.mount_from_camera[:3, 3]
    frame = f"the frame of {calibration.link}" if calibration.link else "the base frame"
    shift, turn = figures["position_deviation_m"] * 1000, math.degrees(figures["turn_deviation_rad"])
    offsets = (
        f"  {name} {offset:+.3f} ± {figures['offset_deviations'][name]:.3f}"
        for name, offset in calibration.joint_offsets.items()
    )
    return [
        f"The camera is at {x:.3f} {y:.3f} {z:.3f} m in {frame}, give or take {shift:.1f} mm and {turn:.2f} degrees.",
        f"The held-out error is {figures['held_out_m'] * 1000:.1f} mm, or {figures['held_out_px']:.2f} pixels, "
        f"over {figures['views']} views.",
        *["The joints' offsets, in radians:"] * bool(calibration.joint_offsets),
        *offsets,
        *figures["warnings"],
        *_missing(figures),
    ]


def describe_labels(figures: dict[str, Any]) -> list[str]:
    lines = [f"Labelled {figures['labelled']} photos. The board does not show in {figures['without_board']}."]
    for it in figures["placements"]:
        lines.append(
            f"{it['folder']}: the two halves of its photos place the part {it['held_out_m'] * 1000:.1f} mm apart. "
            f"The board's held-out error is {it['held_out_px']:.2f} pixels."
        )
        lines += _missing(it)
    return lines
