"""The text that each step of `sim2real rig` prints: its held-out error, and the views that are still missing."""

import math
from typing import TYPE_CHECKING

from perception.formats.calibrations import Calibration

if TYPE_CHECKING:  # One step should not load what the others need.
    from perception.rig.capture import CaptureResult
    from perception.rig.intrinsics import IntrinsicsResult
    from perception.rig.label import LabellingResult

_WIDTH_PER_PIXEL_OF_ERROR = 800  # An image this wide may have a reprojection error of one pixel.


def _describe_missing(missing: list[str]) -> list[str]:
    if not missing:
        return ["No view is missing."]
    return ["Views that are still missing:", *(f"  {view}" for view in missing)]


def describe_camera(result: "IntrinsicsResult") -> list[str]:
    camera = result["camera"]
    error = result["held_out_px"]
    lines = [
        f"At {camera['width']}x{camera['height']} the focal length is {camera['fx']:.1f} pixels, give or take "
        f"{result['focal_deviation']:.1%}, from {result['views']} views. The held-out error is {error:.2f} pixels."
    ]
    if error > camera["width"] / _WIDTH_PER_PIXEL_OF_ERROR:
        lines.append("That is high. Check that the board is flat and sharp, and turn autofocus off.")
    return lines + result["warnings"] + _describe_missing(result["missing"])


def describe_capture(result: "CaptureResult") -> list[str]:
    return [
        f"Added {result['added']} photos, which makes {result['photos']}, and passed over {result['blurred']} "
        "blurred ones.",
        f"A frame that was left out differs from the nearest photo in {result['held_out_change']:.0%} of the image.",
        *_describe_missing(result["missing"]),
    ]


def describe_hand_eye(calibration: Calibration) -> list[str]:
    quality = calibration.quality
    x, y, z = calibration.mount_from_camera[:3, 3]
    frame = f"the frame of {calibration.link}" if calibration.link else "the base frame"
    deviation_mm = quality["position_deviation_m"] * 1000
    deviation_degrees = math.degrees(quality["turn_deviation_rad"])
    lines = [
        f"The camera is at {x:.3f} {y:.3f} {z:.3f} m in {frame}, give or take {deviation_mm:.1f} mm and "
        f"{deviation_degrees:.2f} degrees.",
        f"The held-out error is {quality['held_out_m'] * 1000:.1f} mm, or {quality['held_out_px']:.2f} pixels, "
        f"over {quality['views']} views.",
    ]
    if calibration.joint_offsets:
        lines.append("The joints' offsets, in radians:")
    for name, offset in calibration.joint_offsets.items():
        lines.append(f"  {name} {offset:+.3f} ± {quality['offset_deviations'][name]:.3f}")
    return lines + quality["warnings"] + _describe_missing(quality["missing"])


def describe_labels(result: "LabellingResult") -> list[str]:
    lines = [f"Labelled {result['labelled']} photos. The board does not show in {result['without_board']}."]
    for placement in result["placements"]:
        lines.append(
            f"{placement['folder']}: the two halves of its photos place the part {placement['held_out_m'] * 1000:.1f} "
            f"mm apart. The board's held-out error is {placement['held_out_px']:.2f} pixels."
        )
        lines += _describe_missing(placement["missing"])
    return lines
