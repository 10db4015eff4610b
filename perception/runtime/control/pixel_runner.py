"""The runtime of a pixel policy in two calls: `see` takes frames, and `act` gives safe joint targets."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.calibrations import Calibration
from perception.runtime.control.camera_match import (
    MAX_SAFE_SHIFT,
    MAX_SAFE_TURN_DEG,
    camera_displacement,
    match_intrinsics,
)
from perception.runtime.control.limits import Limits
from perception.runtime.control.onnx_policy import OpenPolicy
from perception.runtime.control.pixel_controller import PixelController
from perception.runtime.control.safe_runner import (
    LOST,
    STALE,
    SafeRunner,
    as_calibration,
    require_camera_frame,
    require_matching_calibration,
)
from perception.runtime.frames import CameraFrame


class _TimedImage(NamedTuple):
    time: float
    rgb: np.ndarray
    depth: np.ndarray | None


class PixelPolicyRunner(SafeRunner):
    """Runs a pixel policy on an arm: it applies the calibration, and enforces the safety limits.

    `see` may run in a thread of its own. The arm holds still while any camera's last frame is stale.
    A camera that is not where the policy was trained with it is logged as a warning, and listed in `warnings`.
    One that is far from there is refused.

    Args:
        policy: The path of a pixel policy.onnx, or that file already open.
        calibration: The result of `sim2real rig handeye`, or its file. It is that of camera 0, and of the joints.
        limits: The safety limits, if not the defaults.
        log: A CSV file in which to log the joints' commands and positions.
        more_calibrations: One for each of the policy's other cameras, in order.
        dry_run: Whether the targets will not be sent to an arm. No camera is then refused for where it is.
    """

    def __init__(
        self,
        policy: str | Path | OpenPolicy,
        calibration: str | Path | Calibration,
        limits: Limits | None = None,
        log: str | Path | None = None,
        more_calibrations: Sequence[str | Path | Calibration] = (),
        dry_run: bool = False,
    ) -> None:
        controller = PixelController(policy)
        path = controller.policy.path
        calibrations = [as_calibration(given) for given in (calibration, *more_calibrations)]
        require(
            len(calibrations) == len(controller.cameras),
            f"{path} reads {len(controller.cameras)} camera(s), and has {len(calibrations)} calibration(s). "
            "Give one for each camera after the first in more_calibrations.",
        )
        warnings = []
        for index, (measured, trained) in enumerate(zip(calibrations, controller.cameras, strict=True)):
            require_matching_calibration(measured, trained.link, controller.joint_names, path)
            if displacement := camera_displacement(controller.policy, index, measured):
                require(
                    dry_run or not displacement.is_unsafe,
                    f"{path} does not move an arm with a camera that is off by over {MAX_SAFE_SHIFT * 100:g} cm or "
                    f"{MAX_SAFE_TURN_DEG:g} degrees. {displacement.description}",
                )
                warnings.append(displacement.description)
                logging.getLogger(__name__).warning("Warning: %s", displacement.description)
        super().__init__(controller, calibrations, limits, log)
        self.controller = controller
        self.warnings = warnings
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.controller.reset()
        self._newest: list[_TimedImage | None] = [None] * len(self.calibrations)
        """Hands each camera's newest image from the thread of `see` to that of `act`."""
        self._used_times = [-np.inf] * len(self.calibrations)
        self._last_sighting_time = -np.inf

    def see(self, frame: CameraFrame, camera_index: int = 0) -> None:
        """Passes a camera's new frame on to the next `act`, as the camera of training would have taken it."""
        require_camera_frame(frame)
        self.controller.check_input(camera_index, frame.depth)
        camera = frame.scaled_intrinsics(self.calibrations[camera_index].camera)
        trained_camera = self.controller.cameras[camera_index].camera
        rgb, depth = match_intrinsics(frame.rgb, frame.depth, camera, trained_camera)
        self._newest[camera_index] = _TimedImage(frame.time, rgb, depth)

    def _take_observations(self, positions: np.ndarray | None, now: float) -> str | None:
        images = [image for image in self._newest if image is not None and not self._is_stale(image.time, now)]
        if len(images) < len(self._newest):
            return STALE
        ages_of_new_images = []
        for index, image in enumerate(images):
            self.controller.see(image.rgb, index, image.depth)
            if image.time > self._used_times[index]:
                self._used_times[index] = image.time
                ages_of_new_images.append(now - image.time)
        self.latency = max(ages_of_new_images, default=None)
        return None

    def _reason_to_discard_targets(self, now: float) -> str | None:
        # The policy's own count stands still while the arm is held, and the part may be moved meanwhile.
        if self.controller.sees_part:
            self._last_sighting_time = now
        return LOST if now - self._last_sighting_time > self.safety_filter.limits.unseen else None
