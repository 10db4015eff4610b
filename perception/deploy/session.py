"""A connected arm. Whatever error or signal ends the session, the arm is told to stop where it is."""

import select
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

import numpy as np

from perception.console import say
from perception.deploy.guard import Watchdog, reporting_driver_errors
from perception.deploy.table_guard import TableGuard, straight_path
from perception.errors import UserError, require
from perception.formats.outcomes import VerdictRecord
from perception.geometry.camera import Camera
from perception.rig.board import AnyBoard
from perception.runtime.control.limits import SafetyStop
from perception.runtime.control.safety import MAX_SAG, SafetyFilter
from perception.runtime.drivers.base import Driver, JointState, Setting
from perception.runtime.drivers.realsense import RealSenseCamera, is_realsense
from perception.runtime.drivers.webcam import Webcam
from perception.runtime.frames import CameraFrame

CONTROL_PERIOD = 0.02
"""Seconds between commands, in every motion but a policy's and an excitation signal's."""
_MOVE_SPEED = 0.8  # Radians a second, on average, of the joint that has farthest to go.
_SETTLING_TIME = 0.4  # Seconds.
_FRAME_TIMEOUT = 5.0  # Seconds.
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
        table: Keeps the links above the table in `move_to`.
    """

    def __init__(self, driver: Driver, safety: SafetyFilter, moves: bool, table: TableGuard | None) -> None:
        self.driver = driver
        self.safety = safety
        self.safety.targets_are_sent = moves
        self.moves = moves
        self.table = table
        self.tool = table.links.chain if table else None
        """The kinematic chain to the tool."""
        self._webcams: dict[int, Webcam | RealSenseCamera] = {}
        self._next_step_time = driver.now()
        self._last_command_time = -np.inf
        self._needs_stopping = False
        self._watchdog = Watchdog()
        self._thread = threading.current_thread()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self._watchdog)
        self._cleanup.callback(self._close_driver)
        self._cleanup.callback(self.safety.log_to, None)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is not None:
                self.stop()

    def _close_driver(self) -> None:
        try:
            with self._watchdog.timing("close()", self.safety.limits.timeout):
                self.driver.close()
        except UserError as error:  # It must not hide the run's result, or the fault that ended it.
            say(str(error))

    def stop(self) -> None:
        """Tells the arm to hold its position, unless it has had no command since the last stop."""
        if not self._needs_stopping:
            return
        try:
            self.hold()
        except (UserError, KeyboardInterrupt):  # The fault that led here matters more.
            say("The arm could not be told to stop. Cut the power.")
        else:
            say("The arm is holding where it is. Support it before you cut its power.")
        finally:
            self._needs_stopping = False

    def hold(self) -> None:
        """Brings the targets to rest where the arm is. Like any others, they keep to the speed limit on the way."""
        sent = None
        while (targets := self.safety.hold()) != sent:
            self._wait(self._last_command_time + self.safety.period)
            self.send(targets)
            sent = targets

    def open_camera(self, source: str | None, camera: Camera, index: int = 0) -> None:
        """Opens a webcam at the `camera`'s size, if `source` names one or the driver has no such camera of its own."""
        driver_has_camera = type(self.driver).frame is not Driver.frame
        if index > 0:
            with reporting_driver_errors("more_frames()"):
                driver_has_camera = len(self.driver.more_frames()) >= index
            require(
                source or driver_has_camera,
                f"The policy reads camera {index}, which the driver lacks. Give its webcam with --more-sources.",
            )
        if source is None and driver_has_camera:
            return
        require(not self.driver.simulated, "A simulated arm has its own camera. Leave --source out.")
        camera_class = RealSenseCamera if source and is_realsense(source) else Webcam
        self._webcams[index] = camera_class(source or "0", (camera.width, camera.height))
        self._cleanup.callback(self._webcams[index].close)

    def latest_frame(self, index: int = 0) -> CameraFrame | None:
        """Returns the newest frame of a camera, or None if it has given none yet."""
        if index in self._webcams:
            return self._webcams[index].frame()
        # A camera that hangs in a thread of its own only makes the frames stale, and a simulated one may be slow.
        blocks_the_arm = threading.current_thread() is self._thread and not self.driver.simulated
        timeout = max(_FRAME_TIMEOUT, self.safety.limits.timeout)
        with self._watchdog.timing("frame()", timeout) if blocks_the_arm else reporting_driver_errors("frame()"):
            return self.driver.more_frames()[index - 1] if index > 0 else self.driver.frame()

    def read(self) -> JointState:
        """The driver's readings, which the safety filter has yet to check."""
        with self._watchdog.timing("read()", self.safety.limits.timeout):
            return self.driver.read()

    def send(self, targets: Mapping[str, float]) -> None:
        """Writes targets that the safety filter has allowed. In a dry run, it does nothing."""
        if self.moves and targets:
            self._needs_stopping = True
            self._last_command_time = self.driver.now()
            with self._watchdog.timing("write()", self.safety.limits.timeout):
                self.driver.write(targets)

    def wait_for_next_step(self, period: float) -> None:
        """Waits until `period` seconds after the last step. Steps that were missed are not made up for."""
        self._next_step_time = max(self._next_step_time + period, self.driver.now())
        self._wait(self._next_step_time)

    def _wait(self, until: float) -> None:
        if until > self.driver.now():
            with reporting_driver_errors("wait()"):
                self.driver.wait(until)

    def step(self, targets: np.ndarray | None = None, period: float = CONTROL_PERIOD) -> None:
        """Reads the arm, commands it towards `targets` (J,) or by default the last ones, and waits out the period."""
        self.safety.check_state(self.read(), self.driver.now())
        self.command(self.safety.targets if targets is None else targets, period)

    def command(self, targets: np.ndarray | None, period: float = CONTROL_PERIOD) -> None:
        """The rest of a `step`, for a caller that has just read the arm. None holds it still."""
        self.send(self.safety.limit_targets(targets, period))
        self.wait_for_next_step(period)

    def read_positions(self) -> np.ndarray:
        """Reads the joint positions (J,), and tries again at each step while they are not to be trusted."""
        while True:
            positions = self.safety.check_state(self.read(), self.driver.now())
            if positions is not None:
                return positions
            self.wait_for_next_step(CONTROL_PERIOD)

    def path_is_clear(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """Whether all links stay above the table on the straight line in joint space from `start` to `goal` (J,)."""
        return self.table is None or self.table.lowest_link(straight_path(start, goal)) is None

    def move_to(
        self, goal: np.ndarray, keep_grip: bool = False, returning: bool = False, speed: float = _MOVE_SPEED
    ) -> None:
        """Moves slowly along a straight line in joint space to `goal` (J,), and comes to rest there.

        With `keep_grip`, the gripper keeps its last target. `returning` says that the arm has been at `goal`, which
        may then touch the table. `speed` is the mean of the fastest joint, in rad/s. Raises SafetyStop if a joint does
        not arrive.
        """
        joints = self.safety.joints
        positions = self.read_positions()
        # A servo bears the arm's weight by its target's lead, which starting from the positions would give up.
        start = positions if self.safety.targets is None else self.safety.targets
        goal = self.safety.within_range(goal)
        if keep_grip:
            goal = np.where(joints.is_gripper, start, goal)
        if self.table:
            fix = "Move the arm clear, with its power off, and start again."
            self.table.require_clear(straight_path(positions, goal), "On the way to its next pose", fix, returning)

        speed = min(speed, self.safety.limits.speed / 2)
        seconds = np.abs((goal - start) / joints.units).max() / speed
        for progress in np.linspace(0, 1, int(seconds / CONTROL_PERIOD) + 2):
            self.step(start + (goal - start) * progress**2 * (3 - 2 * progress))  # Smoothstep.
        for _ in range(round(_SETTLING_TIME / CONTROL_PERIOD)):
            self.step(goal)

        errors = np.abs(self.read_positions() - goal) / joints.units
        errors[joints.is_gripper] = 0  # A gripper stops short when it holds something.
        if errors.max() > MAX_SAG:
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

    def arrange(self, setting: Setting, board: AnyBoard | None = None) -> None:
        """Has the part or a board put in place: by the driver if it can, and otherwise by the operator."""
        with reporting_driver_errors("arrange()"):
            is_arranged = self.driver.arrange(setting, board)
        if not is_arranged:
            self.ask(f"{_INSTRUCTIONS[setting]} Then press Enter.")

    def verdict(self) -> VerdictRecord | None:
        """Whether the attempt succeeded, if the driver knows."""
        with reporting_driver_errors("verdict()"):
            return self.driver.verdict()


def _has_typed_line() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)
