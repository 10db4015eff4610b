"""A connected arm. Whatever error or signal ends the session, the arm is told to stop where it is."""

import select
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.rig.board import Board
from perception.runtime.control.limits import SafetyStop
from perception.runtime.control.safety import SafetyFilter
from perception.runtime.drivers.base import Driver, Setting
from perception.runtime.drivers.webcam import Webcam
from perception.runtime.frames import CameraFrame

CONTROL_PERIOD = 0.02
"""Seconds between commands, in every motion but a policy's and an excitation signal's."""
_MOVE_SPEED = 0.8  # Radians a second, on average, of the joint that has farthest to go.
_SETTLING_TIME = 0.4  # Seconds.
_ARRIVAL_TOLERANCE = 0.15  # Radians.
_TABLE_CLEARANCE = 0.02  # Metres.
_CLEARANCE_TOLERANCE = 0.01  # Metres.
_PATH_SAMPLES = 25
_FRAME_TIMEOUT = 5.0  # Seconds.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_INSTRUCTIONS = {
    "part": "Put the part on the table, in the policy's region, and stand clear.",
    "board in hand": "Fix the hand board to the arm's last link, facing the camera. It must not slip. Stand clear.",
    "board on table": "Lay the table board flat on the table, in the camera's view, and stand clear.",
}


class Session:
    """A driver behind a safety filter, with a control clock and a camera. Use it as a context manager.

    Joint positions here are the model's: the driver's readings plus the calibrated offsets.

    Args:
        driver: The connected arm. The session closes it.
        safety: The filter through which every command passes.
        moves: Whether commands are sent at all.
        tool: The kinematic chain to the tool, if it is known. With it, `move_to` keeps the tool above the table.
        table_height: Metres along the base's z axis.
    """

    def __init__(
        self, driver: Driver, safety: SafetyFilter, moves: bool, tool: Chain | None, table_height: float
    ) -> None:
        self.driver = driver
        self.safety = safety
        self.safety.dry_run = not moves
        self.moves = moves
        self.tool = tool
        self._webcams: dict[int, Webcam] = {}
        self._table_height = table_height
        self._next_step_time = driver.now()
        self._needs_stopping = False
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                previous_handler = signal.signal(number, self._interrupt)
                self._cleanup.callback(signal.signal, number, previous_handler)
        self._cleanup.callback(self.driver.close)
        self._cleanup.callback(self.safety.log_to, None)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is not None:
                self.stop()

    def _interrupt(self, *_: object) -> None:
        for number in _STOP_SIGNALS:  # A second Ctrl-C must not cut the stop short.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    def stop(self) -> None:
        """Tells the arm to hold its position, unless it has had no command since the last stop."""
        if not self._needs_stopping:
            return
        self._needs_stopping = False
        try:
            self.driver.write(self.safety.hold())
        except Exception as error:  # Whatever it is, the fault that led here matters more.
            say(f"The arm could not be told to stop ({error}). Cut its power.")
        else:
            say("The arm is holding where it is. Support it before you cut its power.")

    def open_camera(self, source: str | None, camera: Camera, index: int = 0) -> None:
        """Opens a webcam at the `camera`'s size, if `source` names one or the driver has no such camera of its own."""
        driver_has_camera = type(self.driver).frame is not Driver.frame
        if index > 0:
            driver_has_camera = len(self.driver.more_frames()) >= index
            require(
                source or driver_has_camera,
                f"The policy reads camera {index}, which the driver lacks. Give its webcam with --more-sources.",
            )
        if source is None and driver_has_camera:
            return
        require(not self.driver.simulated, "A simulated arm has its own camera. Leave --source out.")
        self._webcams[index] = Webcam(source or "0", (camera.width, camera.height))
        self._cleanup.callback(self._webcams[index].close)

    def latest_frame(self, index: int = 0) -> CameraFrame | None:
        """Returns the newest frame of a camera, or None if it has given none yet."""
        if index in self._webcams:
            return self._webcams[index].frame()
        return self.driver.more_frames()[index - 1] if index > 0 else self.driver.frame()

    def send(self, targets: Mapping[str, float]) -> None:
        """Writes targets that the safety filter has allowed. In a dry run, it does nothing."""
        if self.moves and targets:
            self._needs_stopping = True
            self.driver.write(targets)

    def wait_for_next_step(self, period: float) -> None:
        """Waits until `period` seconds after the last step. Steps that were missed are not made up for."""
        self._next_step_time = max(self._next_step_time + period, self.driver.now())
        self.driver.wait(self._next_step_time)

    def step(self, targets: np.ndarray | None = None, period: float = CONTROL_PERIOD) -> None:
        """Reads the arm, commands it towards `targets` (J,) or by default the last ones, and waits out the period."""
        self.safety.check_state(self.driver.read(), self.driver.now())
        self.command(self.safety.targets if targets is None else targets, period)

    def command(self, targets: np.ndarray | None, period: float = CONTROL_PERIOD) -> None:
        """The rest of a `step`, for a caller that has just read the arm. None holds it still."""
        self.send(self.safety.limit_targets(targets, period))
        self.wait_for_next_step(period)

    def read_positions(self) -> np.ndarray:
        """Reads the joint positions (J,), and tries again at each step while one of them is not a number."""
        while True:
            positions = self.safety.check_state(self.driver.read(), self.driver.now())
            if positions is not None:
                return positions
            self.wait_for_next_step(CONTROL_PERIOD)

    def path_is_clear(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """Whether the tool stays above the table on the straight line in joint space from `start` to `goal` (J,).

        Where an end of the path is itself low, the rest of the path may be as low.
        """
        if self.tool is None:
            return True
        heights = self.tool.pose(np.linspace(start, goal, _PATH_SAMPLES))[:, 2, 3]
        lowest_allowed = min(heights[0], heights[-1], self._table_height + _TABLE_CLEARANCE) - _CLEARANCE_TOLERANCE
        return bool(heights.min() > lowest_allowed)

    def move_to(self, goal: np.ndarray, keep_grip: bool = False) -> None:
        """Moves slowly along a straight line in joint space to `goal` (J,), and comes to rest there.

        With `keep_grip`, the gripper keeps its last target. Raises SafetyStop if a joint does not arrive.
        """
        joints = self.safety.joints
        start = self.read_positions().copy()
        goal = self.safety.within_range(goal)
        if keep_grip and self.safety.targets is not None:
            grip = self.safety.targets[joints.is_gripper]
            start[joints.is_gripper] = grip
            goal[joints.is_gripper] = grip
        require(
            self.path_is_clear(start, goal),
            "The tool would pass through the table. Lift the arm clear, with its power off, and start again.",
        )

        speed = min(_MOVE_SPEED, self.safety.limits.speed / 2)
        seconds = np.abs((goal - start) / joints.units).max() / speed
        for progress in np.linspace(0, 1, int(seconds / CONTROL_PERIOD) + 2):
            self.step(start + (goal - start) * progress**2 * (3 - 2 * progress))  # Smoothstep.
        for _ in range(round(_SETTLING_TIME / CONTROL_PERIOD)):
            self.step(goal)

        errors = np.abs(self.read_positions() - goal) / joints.units
        errors[joints.is_gripper] = 0  # A gripper stops short when it holds something.
        if errors.max() > _ARRIVAL_TOLERANCE:
            raise SafetyStop(
                f"Safety stop: {joints.names[int(errors.argmax())]} ended {errors.max():.2f} rad from its target. "
                "Check that nothing blocks it, and that its motor has power."
            )

    def wait_for_frame(self, camera_delay: float = 0.0, index: int = 0) -> CameraFrame:
        """Returns a frame that shows the present or later, for a camera that is up to `camera_delay` seconds late."""
        earliest = self.driver.now() + camera_delay
        while self.driver.now() < earliest:
            self.step()
        while self.driver.now() < earliest + _FRAME_TIMEOUT:
            frame = self.latest_frame(index)
            if frame is not None and frame.time >= earliest:
                return frame
            self.step()
        raise UserError(
            f"The camera gave no new frame for {_FRAME_TIMEOUT:g} s. Check it, and the clock of its frames."
        )

    def ask(self, question: str) -> str | None:
        """Returns the operator's answer in lower case, or None without a terminal. The limits are checked meanwhile."""
        if not sys.stdin or not sys.stdin.isatty():
            return None
        say(question)
        if sys.platform != "win32":  # There, `select` takes only sockets.
            while not _has_typed_line():
                self.step()
        return sys.stdin.readline().strip().lower()

    def arrange(self, setting: Setting, board: Board | None = None) -> None:
        """Has the part or a board put in place: by the driver if it can, and otherwise by the operator."""
        if not self.driver.arrange(setting, board):
            self.ask(f"{_INSTRUCTIONS[setting]} Then press Enter.")


def _has_typed_line() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)
