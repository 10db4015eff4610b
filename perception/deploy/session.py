"""A connected arm. Whatever ends the session, the arm is told to stop where it is."""

import select
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.runtime.control.safety import SafetyFilter, SafetyStop
from perception.runtime.drivers.base import Driver, Setting
from perception.runtime.drivers.webcam import Webcam
from perception.runtime.frames import CameraFrame

PERIOD = 0.02
"""Seconds, of every motion but the policy's and the signals'."""
_GLIDE_SPEED, _SETTLING, _ARRIVED = 0.8, 0.4, 0.15  # rad/s, s and rad.
_HEADROOM, _GRAZE = 0.02, 0.01  # Metres.
_FRAME_WAIT = 5.0
_ENDINGS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_INSTRUCTIONS = {
    "part": "Put the part on the table, in the policy's region, and stand clear.",
    "board in hand": "Fix the hand board to the arm's last link, facing the camera. It must not slip. Stand clear.",
    "board on table": "Lay the table board flat on the table, in the camera's view, and stand clear.",
}


class Session:
    def __init__(self, driver: Driver, guard: SafetyFilter, moves: bool, tool: Chain | None, table: float) -> None:
        """Without `moves` nothing is sent. `tool` and the `table`'s height keep a glide above the table."""
        self.driver, self.guard, self.moves, self.tool, self._table = driver, guard, moves, tool, table
        self.frame: Callable[[], CameraFrame | None] = driver.frame
        self._due, self._sent, self._stack = driver.now(), False, ExitStack()

    def __enter__(self) -> Self:
        for ending in _ENDINGS if threading.current_thread() is threading.main_thread() else []:
            self._stack.callback(signal.signal, ending, signal.signal(ending, self._interrupt))
        self._stack.callback(self.driver.close)
        self._stack.callback(self.guard.log_to, None)
        return self

    def _interrupt(self, *_: object) -> None:
        for ending in _ENDINGS:  # A second Ctrl-C must not cut the stop short.
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    def __exit__(self, kind: object, *_: object) -> None:
        with self._stack:
            if kind is not None:
                self.stop()

    def stop(self) -> None:
        if self._sent:
            self._sent = False
            try:
                self.driver.write(self.guard.hold())
            except Exception as error:  # Whatever it is, the fault that led here matters more.
                say(f"The arm could not be told to stop ({error}). Cut its power.")
            else:
                say("The arm is holding where it is. Support it before you cut its power.")

    def open_camera(self, source: str | None, camera: Camera) -> None:
        """The driver's own, unless it has none or `source` names another."""
        if source is not None or type(self.driver).frame is Driver.frame:
            require(not self.driver.simulated, "A simulated arm has its own camera. Leave --source out.")
            webcam = Webcam(source or "0", (camera.width, camera.height))
            self._stack.callback(webcam.close)
            self.frame = webcam.frame

    def send(self, targets: Mapping[str, float]) -> None:
        if self.moves and targets:
            self._sent = True
            self.driver.write(targets)

    def pace(self, period: float) -> None:
        """Waits for the next tick. Ticks that were missed are not made up for."""
        self._due = max(self._due + period, self.driver.now())
        self.driver.wait(self._due)

    def tick(self, wanted: np.ndarray | None = None, period: float = PERIOD) -> None:
        """One period towards `wanted` (J,), or by default towards the last targets."""
        self.guard.sense(self.driver.read(), self.driver.now())
        self.send(self.guard.allow(self.guard.targets if wanted is None else wanted, period))
        self.pace(period)

    def positions(self) -> np.ndarray:
        """(J,), read now."""
        while (positions := self.guard.sense(self.driver.read(), self.driver.now())) is None:
            self.pace(PERIOD)
        return positions

    def path_is_clear(self, start: np.ndarray, goal: np.ndarray) -> bool:
        """Whether the tool stays above the table on a straight line of the joints."""
        if self.tool is None:
            return True
        heights = self.tool.pose(np.linspace(start, goal, 25))[:, 2, 3]
        return bool(heights.min() > min(heights[0], heights[-1], self._table + _HEADROOM) - _GRAZE)

    def glide(self, goal: np.ndarray, keeps_grip: bool = False) -> None:
        """Slowly to `goal` (J,), and to rest there."""
        guard, joints, start = self.guard, self.guard.joints, self.positions().copy()
        goal = guard.within_range(goal)
        if keeps_grip and guard.targets is not None:
            start[joints.grips] = goal[joints.grips] = guard.targets[joints.grips]
        require(
            self.path_is_clear(start, goal),
            "The tool would pass through the table. Lift the arm clear, with its power off, and start again.",
        )
        seconds = np.abs((goal - start) / joints.units).max() / min(_GLIDE_SPEED, guard.limits.speed / 2)
        for share in np.linspace(0, 1, int(seconds / PERIOD) + 2):
            self.tick(start + (goal - start) * share**2 * (3 - 2 * share))
        for _ in range(round(_SETTLING / PERIOD)):
            self.tick(goal)
        misses = np.abs(self.positions() - goal) / joints.units * ~joints.grips
        if misses.max() > _ARRIVED:
            raise SafetyStop(
                f"Safety stop: {joints.names[int(misses.argmax())]} ended {misses.max():.2f} rad from its target. "
                "Check that nothing blocks it, and that its motor has power."
            )

    def fresh_frame(self, age: float = 0.0) -> CameraFrame:
        """One that arrives `age` seconds from now or later, so that a late camera shows the present."""
        since = self.driver.now() + age
        while self.driver.now() < since:
            self.tick()
        while self.driver.now() < since + _FRAME_WAIT:
            if (frame := self.frame()) and frame.time >= since:
                return frame
            self.tick()
        raise UserError(f"The camera gave no new frame for {_FRAME_WAIT:g} s. Check it, and the clock of its frames.")

    def answer(self, question: str) -> str | None:
        """None where there is no terminal to ask at. The limits are watched meanwhile."""
        if not sys.stdin or not sys.stdin.isatty():
            return None
        say(question)
        while sys.platform != "win32" and not select.select([sys.stdin], [], [], 0)[0]:
            self.tick()
        return sys.stdin.readline().strip().lower()

    def arrange(self, setting: Setting, board: Any = None) -> None:
        if not self.driver.arrange(setting, board):
            self.answer(f"{_INSTRUCTIONS[setting]} Then press Enter.")
