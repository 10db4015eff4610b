"""The safety filter, which every command passes on its way to the arm.

`SafetyFilter._command` makes every target, in a stop or a hold as well. It keeps each within `speed` of the last one,
and within `step` of the last trusted position. A reading that would leave no such target is not trusted.
"""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from perception.formats.joint_logs import JointLogWriter
from perception.runtime.control.limits import Joints, Limits
from perception.runtime.control.monitor import Monitor
from perception.runtime.drivers.base import JointState

MAX_SAG = 0.15
"""Radians by which a servo may settle short of its target under the arm's weight. A joint that is further is stuck."""

_SERVO_LAG = 0.25  # Seconds in which a joint catches up with a command. Real SO-101 arms take 0.12 to 0.2.
_MIN_PAUSE = 0.25  # Seconds without a command, after which another program may have moved the arm.
_MIN_DISPLACEMENT = 0.05  # Radians by which a joint must then have left its target, to count as moved.
_CONFIRMATION_TIME = 0.1  # Seconds for which the readings must agree on where it now is.
_MOVES_BY_ITSELF = "The arm keeps moving with no command. Check its cables, and that no other program drives it."


class _PastCommand(NamedTuple):
    targets: np.ndarray
    period: float


class _Displacement(NamedTuple):
    """The first of the readings which say that the arm was moved during a pause."""

    time: float
    positions: np.ndarray


class SafetyFilter:
    """Monitors the arm and limits its targets. Each control step calls `check_state`, and then `limit_targets`.

    Positions and targets in arrays are those of the robot's model, which are the driver's plus the calibrated
    `offsets`. Those in dictionaries are the driver's.
    """

    def __init__(self, joints: Joints, offsets: Mapping[str, float], limits: Limits) -> None:
        self.joints = joints
        self.limits = limits
        self.targets_are_sent: bool | None = None
        """If True, a joint must follow its targets. If False, each step starts from wherever the arm is.

        In a user's own loop it is unknown.
        """
        self.positions: np.ndarray | None = None
        """(J,) the last trusted positions."""
        self.targets: np.ndarray | None = None
        """(J,) the last targets that were allowed."""
        self.was_limited = False
        """Whether `margin`, `speed` or `step` changed the targets that `limit_targets` was last asked for."""
        self.readings_are_numbers = True
        """False if that is why the last readings were not trusted."""
        self.period = 0.0
        """That of the last command, in seconds."""
        self._offsets = np.array([offsets.get(name, 0.0) for name in joints.names])
        self._monitor = Monitor(joints, self._offsets, limits)
        self._reading_is_trusted = False
        self._command_time = -np.inf
        self._recent_commands: deque[_PastCommand] = deque()
        self._held_targets: np.ndarray | None = None
        self._is_released = np.zeros(len(joints.names), bool)
        """(J,) the strained motors that this hold has let go to their positions. It does so only once."""
        self._displacement: _Displacement | None = None
        self._targets_at_last_motion = np.full(len(joints.names), np.nan)
        """(J,) each joint's target when its reading last changed."""
        self._log: JointLogWriter | None = None

    def log_to(self, path: Path | None) -> None:
        """Closes the present joint log, and starts a new one unless `path` is None."""
        if self._log:
            self._log.close()
        self._log = JointLogWriter(path, self.joints.names) if path else None

    def check_state(self, readings: JointState, now: float) -> np.ndarray | None:
        """Checks the readings, and returns the positions (J,), or None if they are not to be trusted.

        Raises a SafetyStop if a limit is broken, and at every call after that.
        """
        self._reading_is_trusted = False
        positions = self._monitor.check(readings, now)
        self.readings_are_numbers = positions is not None
        if positions is None:
            return None
        if self.targets_are_sent is False:
            self._forget_targets()
        elif not self._agrees_with_targets(positions):
            return None
        if self.targets_are_sent:
            self._check_for_stuck_joints(positions)
        self.positions = positions
        self._reading_is_trusted = True
        return positions.copy()

    def limit_targets(self, desired: np.ndarray | None, period: float) -> dict[str, float]:
        """Returns the driver's targets for the next `period` seconds, as near to `desired` (J,) as is safe.

        The arm holds still if `desired` is None or not finite, or if the last reading was not trusted. The result is
        empty while it is unknown where the arm is. After a SafetyStop, this raises it again.
        """
        self._monitor.require_running()
        desired_is_invalid = desired is not None and not np.isfinite(desired).all()
        self._monitor.stop_if_persistent(
            desired_is_invalid, "The targets are not numbers. Export the policy again, and check the calibration."
        )
        # A caller that is early gets less travel, and one that is late gets no more.
        seconds = min(self._monitor.now - self._command_time, max(period, self.period))
        if self.targets is None:
            seconds = period
        driver_targets = self._command(None if desired_is_invalid else desired, seconds, period)
        self._write_log()
        return driver_targets

    def hold(self) -> dict[str, float]:
        """Returns the driver's targets that keep the arm where it was when it began to hold, and keep its grip.

        They too keep to the speed limit, so those of a fast arm take a few calls, a control period apart, to settle.
        """
        return self._command(None, self.period, self.period)

    def stop(self, reason: str) -> NoReturn:
        """Raises a SafetyStop, which stays in force."""
        self._monitor.stop(reason)

    def within_range(self, positions: np.ndarray) -> np.ndarray:
        """Clips positions (..., J) to the joints' ranges, less the margin."""
        low, high = self.joints.ranges.T
        margins = np.minimum(self.limits.margin * self.joints.units, (high - low) / 2)
        return positions.clip(low + margins, high - margins)

    def _command(self, desired: np.ndarray | None, seconds: float, period: float) -> dict[str, float]:
        """Moves the targets towards `desired` (J,), or those of a hold, by at most `seconds` at the speed limit."""
        self.was_limited = False
        positions = self.positions
        if positions is None or self._displacement:
            return {}
        if self.targets is None:
            if not self._reading_is_trusted:  # Of two readings that disagree, either may be the wrong one.
                return {}
            self.targets = positions
            self._recent_commands.append(_PastCommand(positions, period))
        last_targets = self.targets

        if desired is None or not self._reading_is_trusted:
            desired = self._targets_to_hold(positions, last_targets)
            in_range = desired
        else:
            self._held_targets = None
            # A target that is outside the range already is not jerked in, but it may go no further out.
            low, high = self.within_range(self.joints.ranges.T)
            in_range = desired.clip(np.minimum(low, last_targets), np.maximum(high, last_targets))
        max_travel = self.limits.speed * seconds * self.joints.units
        in_speed = in_range.clip(last_targets - max_travel, last_targets + max_travel)
        max_step = self.limits.step * self.joints.units
        self.targets = in_speed.clip(positions - max_step, positions + max_step)

        self.was_limited = self._held_targets is None and not np.allclose(desired, self.targets)
        self._remember(_PastCommand(self.targets, period))
        return dict(zip(self.joints.names, (self.targets - self._offsets).tolist(), strict=True))

    def _targets_to_hold(self, positions: np.ndarray, last_targets: np.ndarray) -> np.ndarray:
        """The targets (J,) of a hold. They do not follow later readings, or the arm would sink under its own weight.

        Nor are they simply the positions, which would give up the lead with which a soft servo bears that weight.
        Each is the nearest to its joint of the targets that the joint has had time to catch up with.
        """
        if self._held_targets is None:
            recent_targets = [command.targets for command in self._recent_commands]
            nearest = positions.clip(np.min(recent_targets, axis=0), np.max(recent_targets, axis=0))
            is_stuck = self.joints.distances(nearest, positions) > MAX_SAG
            self._held_targets = np.where(self.joints.is_gripper, last_targets, np.where(is_stuck, positions, nearest))
            self._is_released[:] = False
        # A motor that is too hot or overloaded stops pushing, and such a gripper stops squeezing.
        to_release = self._monitor.is_strained & ~self._is_released
        self._held_targets[to_release] = positions[to_release]
        self._is_released |= to_release
        return self._held_targets

    def _remember(self, command: _PastCommand) -> None:
        self._command_time = self._monitor.now
        self.period = command.period
        recent = self._recent_commands
        recent.append(command)
        while sum(past.period for past in recent) - recent[0].period > _SERVO_LAG:
            recent.popleft()

    def _forget_targets(self) -> None:
        self.targets = None
        self._held_targets = None
        self._recent_commands.clear()

    def _agrees_with_targets(self, positions: np.ndarray) -> bool:
        """Whether the joints can be at `positions` (J,), given what they were told."""
        if self.positions is None:
            return True
        targets = self.positions if self.targets is None else self.targets
        leads = self.joints.distances(targets, positions)
        elapsed = self._monitor.now - self._command_time

        is_displaced = leads > self.joints.distances(targets, self.positions) + _MIN_DISPLACEMENT
        is_after_pause = self.targets is not None and elapsed > _MIN_PAUSE + self.period
        if is_after_pause and is_displaced.any():
            return self._confirm_displacement(positions, targets, is_displaced)
        self._displacement = None
        self._monitor.stop_if_persistent(False, _MOVES_BY_ITSELF)

        is_too_far = leads > self.limits.step + self.limits.speed * min(elapsed, self.period)
        for name, joint_is_too_far in zip(self.joints.names, is_too_far, strict=True):
            self._monitor.stop_if_persistent(
                joint_is_too_far,
                f"{name} reads over {self.limits.step:g} rad from its target. Check its cable, that nothing pushes it, "
                "and that its motor has power.",
            )
        return not is_too_far.any()

    def _confirm_displacement(self, positions: np.ndarray, targets: np.ndarray, is_displaced: np.ndarray) -> bool:
        """Takes up an arm that was moved during a pause, such as back to its home, once the readings agree on that.

        Until then no targets are given, since the old ones would pull it back.
        """
        now = self._monitor.now
        first = self._displacement
        if first is None or self.joints.distances(first.positions, positions).max() > _MIN_DISPLACEMENT:
            first = _Displacement(now, positions)
            self._displacement = first
        is_in_reach = self.joints.distances(targets, positions).max() <= self.limits.speed * (now - self._command_time)
        is_confirmed = now - first.time >= _CONFIRMATION_TIME
        self._monitor.stop_if_persistent(is_in_reach and not is_confirmed, _MOVES_BY_ITSELF)
        if not (is_confirmed and is_in_reach):
            return False
        self._displacement = None
        self._forget_targets()
        max_step = self.limits.step * self.joints.units
        self.targets = np.where(is_displaced, positions, targets).clip(positions - max_step, positions + max_step)
        self._recent_commands.append(_PastCommand(self.targets, self.period))
        return True

    def _check_for_stuck_joints(self, positions: np.ndarray) -> None:
        """Stops if a reading stays exactly the same while its target moves on. A gripper may stall."""
        if self.targets is None or self.positions is None:
            self._targets_at_last_motion = positions
            return
        self._targets_at_last_motion = np.where(positions != self.positions, self.targets, self._targets_at_last_motion)
        is_stuck = self.joints.distances(self.targets, self._targets_at_last_motion) > MAX_SAG
        for name, joint_is_stuck in zip(self.joints.names, is_stuck & ~self.joints.is_gripper, strict=True):
            self._monitor.stop_if_persistent(
                joint_is_stuck,
                f"{name} does not follow its target. Check that nothing blocks it, that its motor has power, and that "
                "the driver's readings are fresh.",
            )

    def _write_log(self) -> None:
        if not self._log or self.targets is None or self.positions is None:
            return
        positions = self.positions if self._reading_is_trusted else np.full_like(self.positions, np.nan)
        self._log.add(self._monitor.now, self.targets, positions)
