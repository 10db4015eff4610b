"""The control step that the runners of pose policies and of pixel policies share."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from perception.errors import require
from perception.formats.calibrations import Calibration, read_calibration
from perception.runtime.control.limits import Joints, Limits
from perception.runtime.control.safety import SafetyFilter
from perception.runtime.drivers.base import JointState
from perception.runtime.frames import CameraFrame

# The values of `SafeRunner.holding`. They are also stored in outcomes.json.
STALE = "no fresh frame"
LOST = "the part is not in sight"
NOT_A_NUMBER = "a value is not a number"
UNTRUSTED = "a joint reads far from its target"

_MAX_CLOCK_SKEW = 1  # Seconds by which a frame's timestamp may be ahead of the time that `act` is given.


class UncheckedController(Protocol):
    """A policy that acts on what it was last shown, and makes no safety checks."""

    joints: Joints
    joint_names: list[str]
    control_hz: float

    def act(
        self,
        joints: Mapping[str, float],
        imu: Sequence[float] | None = None,
        loads: Mapping[str, float] | None = None,
        ranges: Sequence[float] | None = None,
    ) -> dict[str, float]: ...

    def pause(self) -> None: ...

    def set_last_targets(self, targets: np.ndarray) -> None: ...


class SafeRunner(ABC):
    """Puts a controller behind the safety filter, and holds the arm still whenever the policy cannot act."""

    def __init__(
        self,
        controller: UncheckedController,
        calibrations: Sequence[Calibration],
        limits: Limits | None,
        log: str | Path | None,
    ) -> None:
        self._controller = controller
        self.calibrations = list(calibrations)
        """One for each camera. The first also holds the joints' offsets."""
        self.calibration = calibrations[0]
        self.warnings: list[str] = []
        """What is wrong with the calibrations, but does not stop the policy from running."""
        self.joint_names = controller.joint_names
        self.control_hz = controller.control_hz
        self.safety_filter = SafetyFilter(controller.joints, self.calibration.joint_offsets, limits or Limits())
        self.safety_filter.log_to(Path(log) if log else None)
        self.holding: str | None = STALE
        """Why the last `act` held the arm still, or None if the policy acted."""
        self.latency: float | None = None
        """If the last `act` used a new observation: the seconds from that frame's arrival to the call."""
        self.exploration = np.zeros(len(self.joint_names))
        """(J,) by which the policy is told that the joints are further on than they are. It then aims elsewhere."""

    def reset(self) -> None:
        """Forgets what was seen and the policy's memory, before a new attempt. A safety stop stays in force."""
        self.holding = STALE
        self.latency = None

    def act(self, readings: JointState, now: float | None = None) -> dict[str, float]:
        """Returns joint targets for the driver. Call it at `control_hz`, with `now` on the frames' clock.

        The targets are empty while it is unknown where the arm is. If it raises, send `hold()` and end the run.
        """
        if now is None:
            now = time.monotonic()
        self.latency = None
        positions = self.safety_filter.check_state(readings, now)
        self.holding = self._take_observations(positions, now)
        if positions is None:
            self.holding = UNTRUSTED if self.safety_filter.readings_are_numbers else NOT_A_NUMBER

        desired = None
        if self.holding or positions is None:
            self._controller.pause()
        else:
            if self.safety_filter.targets is not None:
                self._controller.set_last_targets(self.safety_filter.targets + self.exploration)
            joints = dict(zip(self.joint_names, (positions + self.exploration).tolist(), strict=True))
            targets = self._controller.act(joints, readings.imu, readings.loads, readings.ranges)
            desired = np.array(list(targets.values())) - self.exploration
            if not np.isfinite(desired).all():
                self.holding = NOT_A_NUMBER
            elif reason := self._reason_to_discard_targets(now):
                self.holding = reason
                desired = None
        return self.safety_filter.limit_targets(desired, 1 / self.control_hz)

    def hold(self) -> dict[str, float]:
        """Returns targets that stop the arm where it is, and keep its grip.

        They keep to the speed limit, so call it at `control_hz` until they no longer change.
        """
        return self.safety_filter.hold()

    @abstractmethod
    def _take_observations(self, positions: np.ndarray | None, now: float) -> str | None:
        """Gives the controller what `see` has left. Returns why that is not enough to act on, or None if it is.

        `positions` (J,) are the joints' at `now`, or None if they are not trusted.
        """

    def _reason_to_discard_targets(self, now: float) -> str | None:
        """Why the arm must hold still after all, for a policy that shows only by acting whether it sees the part."""
        return None

    def _is_stale(self, frame_time: float, now: float) -> bool:
        age = now - frame_time
        require(
            age > -_MAX_CLOCK_SKEW, "A frame's time is in the future. Stamp frames and call act() by the same clock."
        )
        return age > self.safety_filter.limits.frame_age


def require_camera_frame(frame: object) -> None:
    require(isinstance(frame, CameraFrame), 'State the colour order: see(CameraFrame(pixels, "bgr")).')


def as_calibration(calibration: str | Path | Calibration) -> Calibration:
    """Reads a calibration's file. One that has been read already is returned as it is."""
    if isinstance(calibration, Calibration):
        return calibration
    result = read_calibration(Path(calibration))
    if result.is_simulated:
        logging.getLogger(__name__).warning(
            "Warning: %s is of the simulated arm. On a real one, run `sim2real rig handeye` first.", calibration
        )
    return result


def require_matching_calibration(
    calibration: Calibration, camera_link: str | None, joint_names: Sequence[str], policy: Path
) -> None:
    """Refuses a calibration that was made for another camera mount or another arm than the policy's."""
    fix = "Run `sim2real rig handeye` with this policy's run."
    calibrated_mount = _describe_mount(calibration.link)
    trained_mount = _describe_mount(camera_link)
    require(
        calibrated_mount == trained_mount,
        f"The calibrated camera is {calibrated_mount}, and that of {policy} is {trained_mount}. {fix}",
    )
    unknown_joints = sorted(set(calibration.joint_offsets) - set(joint_names))
    require(
        not unknown_joints,
        f"The calibration is for an arm with {', '.join(unknown_joints)}, and {policy} drives "
        f"{', '.join(joint_names)}. {fix}",
    )


def _describe_mount(link: str | None) -> str:
    return f"on the link {link}" if link else "fixed"
