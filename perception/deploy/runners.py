"""All in which `deploy` treats a pose policy and a pixel policy differently."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.evaluate.overlay import overlay
from perception.formats.calibrations import Calibration
from perception.formats.models import find_policy_encoder
from perception.geometry.drawing import GREEN, draw_caption, draw_point
from perception.geometry.poses import invert, transform
from perception.runtime.control.limits import Limits
from perception.runtime.control.onnx_policy import OpenPolicy
from perception.runtime.control.pixel_runner import PixelPolicyRunner
from perception.runtime.control.policy_runner import PolicyRunner
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate

Runner = PolicyRunner | PixelPolicyRunner


class FrameResult(NamedTuple):
    is_tracked: bool
    """Whether the part was tracked in the frame. For a pixel policy, whether its last step saw the part."""
    estimate: Estimate | None


def make_runner(
    policy: OpenPolicy, encoder: Path | None, calibrations: Sequence[Calibration], limits: Limits, dry_run: bool
) -> Runner:
    """`calibrations` has one for each of the policy's cameras. Without `encoder`, a pose policy gets its own.

    `dry_run` says that the policy's targets will not be sent to the arm.
    """
    if not policy.reads_pixels:
        encoder = encoder or find_policy_encoder(policy.path, policy.metadata)
        return PolicyRunner(encoder, policy, calibrations[0], limits)
    require(encoder is None, f"{policy.path} has its encoder inside. Leave --encoder out.")
    return PixelPolicyRunner(policy, calibrations[0], limits, more_calibrations=calibrations[1:], dry_run=dry_run)


def show_frame(runner: Runner, frame: CameraFrame, camera_index: int) -> FrameResult:
    if isinstance(runner, PixelPolicyRunner):
        runner.see(frame, camera_index)
        return FrameResult(runner.controller.sees_part, None)
    estimate = runner.see(frame).estimate
    return FrameResult(estimate is not None, estimate)


def held_pose(runner: Runner) -> np.ndarray | None:
    """The `base_from_part` (4, 4) that the policy acts on. A pixel policy has none."""
    return runner.controller.base_from_part if isinstance(runner, PolicyRunner) else None


def part_centre(runner: Runner) -> np.ndarray | None:
    """Where (3,) the policy takes the part's centre to be, in the base frame. None if it has not seen the part."""
    if isinstance(runner, PixelPolicyRunner):
        return runner.controller.part_centre
    base_from_part = held_pose(runner)
    return None if base_from_part is None else transform(base_from_part, runner.controller.estimator.part.centre)


def draw_overlay(runner: Runner, frame: CameraFrame, camera_index: int, estimate: Estimate | None) -> np.ndarray:
    """A frame with the tracked pose, or for a pixel policy and a fixed camera, the part's estimated centre."""
    calibration = runner.calibrations[camera_index]
    camera = frame.scaled_intrinsics(calibration.camera)
    if isinstance(runner, PolicyRunner):
        return overlay(frame.rgb, camera, runner.controller.estimator.part, estimate)

    image = frame.rgb.copy()
    centre = part_centre(runner)
    if centre is None:
        draw_caption(image, "the part was not seen")
        return image
    caption = "the part's estimated centre: {:.3f} {:.3f} {:.3f} m".format(*centre)
    if calibration.link is None:
        draw_point(image, transform(invert(calibration.mount_from_camera), centre), camera, GREEN)
        caption = f"green, {caption}"
    draw_caption(image, caption)
    return image
