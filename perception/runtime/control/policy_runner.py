"""The whole runtime in two calls: `see` takes frames, and `act` turns joint states into safe joint targets."""

import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.calibrations import Calibration, read_calibration
from perception.runtime.control.controller import Controller, PoseObservation, level_table, make_observation
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy
from perception.runtime.control.safety import Limits, SafetyFilter
from perception.runtime.drivers.base import JointState
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.tracker import Track, Tracker

# The values of `PolicyRunner.holding`. They are also stored in outcomes.json.
STALE = "no fresh frame"
LOST = "the part is not in sight"
NOT_A_NUMBER = "a value is not a number"

_JOINT_HISTORY_LENGTH = 200  # Control steps.
_MAX_CLOCK_SKEW = 1  # Seconds by which a frame's timestamp may be ahead of the time that `act` is given.


class _TimedObservation(NamedTuple):
    time: float
    observation: PoseObservation


class _TimedPositions(NamedTuple):
    time: float
    positions: np.ndarray


def _describe_mount(link: str | None) -> str:
    return f"on the link {link}" if link else "fixed"


def _require_matching_calibration(calibration: Calibration, controller: Controller, policy: Path) -> None:
    """Refuses a calibration that was made for another camera mount or another arm than the policy's."""
    fix = "Run `sim2real rig handeye` with this policy's run."
    calibrated_mount = _describe_mount(calibration.link)
    trained_mount = _describe_mount(controller.camera_link)
    require(
        calibrated_mount == trained_mount,
        f"The calibrated camera is {calibrated_mount}, and that of {policy} is {trained_mount}. {fix}",
    )
    unknown_joints = sorted(set(calibration.joint_offsets) - set(controller.joint_names))
    require(
        not unknown_joints,
        f"The calibration is for an arm with {', '.join(unknown_joints)}, and {policy} drives "
        f"{', '.join(controller.joint_names)}. {fix}",
    )


class PolicyRunner:
    """Runs a policy on an arm: it tracks the part, applies the calibration, and enforces the safety limits.

    `see` may run in a thread of its own, so that a slow frame never delays `act`.

    Args:
        encoder: The path of encoder.onnx.
        policy: The path of policy.onnx, or that file already open.
        calibration: The result of `sim2real rig handeye`, or its file.
        limits: The safety limits, if not the defaults.
        log: A CSV file in which to log the joints' commands and positions.
    """

    def __init__(
        self,
        encoder: str | Path,
        policy: str | Path | OpenPolicy,
        calibration: str | Path | Calibration,
        limits: Limits | None = None,
        log: str | Path | None = None,
    ) -> None:
        if not isinstance(calibration, Calibration):
            calibration = read_calibration(Path(calibration))
        policy = open_policy(policy)
        controller = Controller(encoder, policy, calibration.camera, calibration.mount_from_camera)
        _require_matching_calibration(calibration, controller, policy.path)
        self.calibration = calibration
        self.controller = controller
        self.joint_names = controller.joint_names
        self.control_hz = controller.control_hz
        self.safety_filter = SafetyFilter(controller.joints, calibration.joint_offsets, limits or Limits())
        self.safety_filter.log_to(Path(log) if log else None)

        # Only a policy that was trained with a known table gets one. The measured table is then the better one.
        self._table = level_table(controller.table_height)
        if self._table is not None and calibration.table is not None:
            self._table = calibration.table
        self._tracker = Tracker(controller.estimator, calibration.camera)
        self._joint_history: deque[_TimedPositions] = deque(maxlen=_JOINT_HISTORY_LENGTH)
        self.reset()

    def reset(self) -> None:
        """Forgets the part and the policy's memory, before a new attempt. A safety stop stays in force."""
        self.controller.reset()
        self._tracker.reset()
        self._pending: deque[_TimedObservation] = deque(maxlen=1)
        """Hands the newest observation from the thread of `see` to that of `act`."""
        self._last_frame_time = -np.inf
        self._last_observation_time = -np.inf
        self.holding: str | None = STALE
        """Why the last `act` held the arm still, or None if the policy acted."""
        self.latency: float | None = None
        """If the last `act` used a new observation: the seconds from that frame's arrival to the call."""

    def see(self, frame: CameraFrame) -> Track:
        """Tracks the part in a new frame, and passes the observation on to the next `act`."""
        require(isinstance(frame, CameraFrame), 'State the colour order: see(CameraFrame(pixels, "bgr")).')
        controller = self.controller
        joints = None
        if controller.camera_link:
            exposure_time = frame.time - (self.calibration.camera_delay or 0)
            joints = self._joints_at(exposure_time)
            if joints is None:  # Until the first `act`, the camera could be anywhere.
                return Track("searching", frame.time)
        base_from_camera = controller.base_from_camera(joints)
        track = self._tracker.update(frame, base_from_camera)
        if track.estimate is not None:
            observation = make_observation(
                controller.estimator,
                frame.rgb,
                track.estimate,
                base_from_camera,
                self._table,
                controller.reads_features,
            )
            self._pending.append(_TimedObservation(frame.time, observation))
        self._last_frame_time = frame.time
        return track

    def act(self, readings: JointState, now: float | None = None) -> dict[str, float]:
        """Returns joint targets for the driver. Call it at `control_hz`, with `now` on the frames' clock.

        If it raises a SafetyStop, send `hold()` to the arm and end the run.
        """
        if now is None:
            now = time.monotonic()
        self.latency = None
        positions = self.safety_filter.check_state(readings, now)
        if positions is not None:
            self._joint_history.append(_TimedPositions(now, positions))
        frame_age = now - self._last_frame_time
        require(
            frame_age > -_MAX_CLOCK_SKEW,
            "A frame's time is in the future. Stamp frames and call act() by the same clock.",
        )
        self._use_pending_observation(now)

        desired = None
        self.holding = self._reason_to_hold(readings, positions, frame_age, now)
        if self.holding or positions is None:
            self.controller.pause()
        else:
            joints = dict(zip(self.joint_names, positions.tolist(), strict=True))
            targets = self.controller.act(joints, readings.imu)
            desired = np.array(list(targets.values()))
            if not np.isfinite(desired).all():
                self.holding = NOT_A_NUMBER
        return self.safety_filter.limit_targets(desired, 1 / self.control_hz)

    def hold(self) -> dict[str, float]:
        """Returns targets that stop the arm where it is, and keep its grip."""
        return self.safety_filter.hold()

    def _use_pending_observation(self, now: float) -> None:
        """Gives the controller the observation that `see` left, unless it is already stale."""
        if not self._pending:
            return
        frame_time, observation = self._pending.pop()
        if now - frame_time <= self.safety_filter.limits.frame_age:
            self.controller.update_held_pose(observation)
            self._last_observation_time = frame_time
            self.latency = now - frame_time

    def _reason_to_hold(
        self, readings: JointState, positions: np.ndarray | None, frame_age: float, now: float
    ) -> str | None:
        limits = self.safety_filter.limits
        if positions is None:
            return NOT_A_NUMBER
        if readings.imu is not None and not np.isfinite(readings.imu).all():
            return NOT_A_NUMBER
        if frame_age > limits.frame_age:
            return STALE
        if self.controller.base_from_part is None or now - self._last_observation_time > limits.unseen:
            return LOST
        return None

    def _joints_at(self, moment: float) -> dict[str, float] | None:
        """Interpolates the joint positions at a past moment. Returns None before the first reading."""
        history = self._joint_history.copy()  # `act` may be appending to it.
        if not history:
            return None
        times = [entry.time for entry in history]
        paths = np.transpose([entry.positions for entry in history])
        return {name: float(np.interp(moment, times, path)) for name, path in zip(self.joint_names, paths, strict=True)}
