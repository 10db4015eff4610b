"""The whole runtime in two calls: `see` takes frames, and `act` turns joint states into safe joint targets."""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.formats.calibrations import Calibration
from perception.runtime.control.controller import Controller, PoseObservation, level_table, make_observation
from perception.runtime.control.limits import Limits
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy
from perception.runtime.control.safe_runner import (
    LOST,
    STALE,
    SafeRunner,
    as_calibration,
    require_camera_frame,
    require_matching_calibration,
)
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.tracker import Track, Tracker

_JOINT_HISTORY_LENGTH = 200  # Control steps.


class _TimedObservation(NamedTuple):
    time: float
    observation: PoseObservation


class _TimedPositions(NamedTuple):
    time: float
    positions: np.ndarray


class PolicyRunner(SafeRunner):
    """Runs a pose policy on an arm: it tracks the part, applies the calibration, and enforces the safety limits.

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
        calibration = as_calibration(calibration)
        policy = open_policy(policy)
        controller = Controller(encoder, policy, calibration.camera, calibration.mount_from_camera)
        require_matching_calibration(calibration, controller.camera_link, controller.joint_names, policy.path)
        super().__init__(controller, [calibration], limits, log)
        self.controller = controller

        # Only a policy that was trained with a known table gets one. The measured table is then the better one.
        self._table = level_table(controller.table_height)
        if self._table is not None and calibration.table is not None:
            self._table = calibration.table
        controller.estimator.warm_up(calibration.camera)
        self._tracker = Tracker(controller.estimator, calibration.camera)
        self._joint_history: deque[_TimedPositions] = deque(maxlen=_JOINT_HISTORY_LENGTH)
        self.reset()

    def reset(self) -> None:
        """Forgets the part and the policy's memory, before a new attempt. A safety stop stays in force."""
        super().reset()
        self.controller.reset()
        self._tracker.reset()
        self._pending: deque[_TimedObservation] = deque(maxlen=1)
        """Hands the newest observation from the thread of `see` to that of `act`."""
        self._last_frame_time = -np.inf
        self._last_observation_time = -np.inf

    def see(self, frame: CameraFrame) -> Track:
        """Tracks the part in a new frame, and passes the observation on to the next `act`."""
        require_camera_frame(frame)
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

    def _take_observations(self, positions: np.ndarray | None, now: float) -> str | None:
        if positions is not None:
            self._joint_history.append(_TimedPositions(now, positions))
        is_stale = self._is_stale(self._last_frame_time, now)
        self._use_pending_observation(now)
        if is_stale:
            return STALE
        unseen_seconds = now - self._last_observation_time
        if self.controller.base_from_part is None or unseen_seconds > self.safety_filter.limits.unseen:
            return LOST
        return None

    def _use_pending_observation(self, now: float) -> None:
        """Gives the controller the observation that `see` left, unless it is already stale."""
        if not self._pending:
            return
        frame_time, observation = self._pending.pop()
        if now - frame_time <= self.safety_filter.limits.frame_age:
            self.controller.update_held_pose(observation)
            self._last_observation_time = frame_time
            self.latency = now - frame_time

    def _joints_at(self, moment: float) -> dict[str, float] | None:
        """Interpolates the joint positions at a past moment. Returns None before the first reading."""
        history = self._joint_history.copy()  # `act` may be appending to it.
        if not history:
            return None
        times = [entry.time for entry in history]
        paths = np.transpose([entry.positions for entry in history])
        return {name: float(np.interp(moment, times, path)) for name, path in zip(self.joint_names, paths, strict=True)}
