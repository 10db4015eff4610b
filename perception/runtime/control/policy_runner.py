"""The whole runtime in two calls: frames in, and readings in for safe targets out."""

import time
from collections import deque
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.formats.calibrations import Calibration, read_calibration
from perception.runtime.control.controller import Controller, PoseObservation, level_table, make_observation
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy
from perception.runtime.control.safety import Limits, SafetyFilter
from perception.runtime.drivers.base import JointState
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.tracker import Track, Tracker

STALE, LOST, NOT_A_NUMBER = "no fresh frame", "the part is not in sight", "a value is not a number"
_REMEMBERED_READINGS = 200


class PolicyRunner:
    """`see` may run in a thread of its own, so that a slow frame never delays `act`."""

    def __init__(
        self,
        encoder: str | Path,
        policy: str | Path | OpenPolicy,
        calibration: str | Path | Calibration,
        limits: Limits | None = None,
        log: str | Path | None = None,
    ) -> None:
        own = calibration if isinstance(calibration, Calibration) else read_calibration(Path(calibration))
        self.calibration = own
        policy = open_policy(policy)
        self.controller = controller = Controller(encoder, policy, own.camera, own.mount_from_camera)
        self.joint_names, self.control_hz = controller.joint_names, controller.control_hz
        places = [f"on the link {it}" if it else "fixed" for it in (own.link, controller.camera_link)]
        require(
            places[0] == places[1],
            f"The calibrated camera is {places[0]}, and that of {policy.path} is {places[1]}. Run `sim2real rig handeye` "
            "with this policy's run.",
        )
        strangers = sorted(set(own.joint_offsets) - set(self.joint_names))
        require(
            not strangers,
            f"The calibration is for an arm with {', '.join(strangers)}, and {policy.path} drives "
            f"{', '.join(self.joint_names)}. Run `sim2real rig handeye` with this policy's run.",
        )
        self.guard = SafetyFilter(controller.joints, own.joint_offsets, limits or Limits())
        self.guard.log_to(Path(log) if log else None)
        self._table = level_table(controller.table_height)
        if self._table is not None and own.table is not None:
            self._table = own.table
        self._tracker = Tracker(controller.estimator, own.camera)
        self._readings: deque[tuple[float, np.ndarray]] = deque(maxlen=_REMEMBERED_READINGS)
        self.reset()

    def reset(self) -> None:
        """Forgets the part and the policy's memory, before a new attempt. A safety stop is not forgotten."""
        self.controller.reset()
        self._tracker.reset()
        self._news: deque[tuple[float, PoseObservation]] = deque(maxlen=1)
        self._frame_time = self._seen_time = -np.inf
        self.holding: str | None = STALE
        """Why the last `act` held still."""
        self.latency: float | None = None
        """Seconds from the frame that the last `act` took in to that call, if it took one in."""

    def see(self, frame: CameraFrame) -> Track:
        require(isinstance(frame, CameraFrame), 'State the colour order: see(CameraFrame(pixels, "bgr")).')
        controller, joints = self.controller, self._joints_at(frame.time - (self.calibration.camera_delay or 0))
        if joints is None and controller.camera_link:  # Until the first `act`, the camera could be anywhere.
            return Track("searching", frame.time)
        eye = controller.base_from_camera(joints)
        track = self._tracker.update(frame, eye)
        if track.estimate:
            known = eye, self._table, controller.reads_features
            self._news.append((frame.time, make_observation(controller.estimator, frame.rgb, track.estimate, *known)))
        self._frame_time = frame.time
        return track

    def act(self, readings: JointState, now: float | None = None) -> dict[str, float]:
        """Targets for the driver. Call it at `control_hz`, with `now` on the frames' clock.

        On a SafetyStop, send `hold()` and end the run.
        """
        now, controller, self.latency = time.monotonic() if now is None else now, self.controller, None
        positions, wanted = self.guard.sense(readings, now), None
        if positions is not None:
            self._readings.append((now, positions))
        age = now - self._frame_time
        require(age > -1, "A frame's time is in the future. Stamp frames and call act() by the same clock.")
        if self._news:
            taken, sighting = self._news.pop()
            if now - taken <= self.guard.limits.frame_age:
                controller.update_held_pose(sighting)
                self._seen_time, self.latency = taken, now - taken
        unusable = positions is None or (readings.imu is not None and not np.isfinite(readings.imu).all())
        self.holding = NOT_A_NUMBER if unusable else STALE if age > self.guard.limits.frame_age else None
        lost = controller.base_from_part is None or now - self._seen_time > self.guard.limits.unseen
        self.holding = self.holding or (LOST if lost else None)
        if self.holding or positions is None:
            controller.pause()
        else:
            targets = controller.act(dict(zip(self.joint_names, positions.tolist(), strict=True)), readings.imu)
            wanted = np.array(list(targets.values()))
            self.holding = None if np.isfinite(wanted).all() else NOT_A_NUMBER
        return self.guard.allow(wanted, 1 / self.control_hz)

    def hold(self) -> dict[str, float]:
        """Targets that stop the arm where it is, and keep its grip."""
        return self.guard.hold()

    def _joints_at(self, moment: float) -> dict[str, float] | None:
        past = self._readings.copy()  # `act` may be adding to it.
        if not past or not self.controller.camera_link:
            return None
        times, positions = zip(*past, strict=True)
        each = zip(self.joint_names, np.transpose(positions), strict=True)
        return {name: float(np.interp(moment, times, values)) for name, values in each}
