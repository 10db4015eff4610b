"""The checks that need only the arm's readings: their form, range and speed, and the motors' loads and heat."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from perception.errors import UserError, require
from perception.runtime.control.limits import Joints, Limits, SafetyStop
from perception.runtime.drivers.base import JointState

# A joint stops the run at this multiple of the speed limit. Delayed commands arrive in bursts, so a healthy joint can
# exceed the limit itself.
_RUNAWAY_FACTOR = 2.0
_SPEED_WINDOW = 0.08  # Seconds over which speed is measured. Over less, one late reading would pass for speed.
_RESTART_PAUSE = 60.0  # Seconds that are taken to have passed when the caller's clock starts anew.


class _PastReading(NamedTuple):
    time: float
    positions: np.ndarray


class Monitor:
    """Raises a SafetyStop when the readings break a limit, and at every check after that."""

    def __init__(self, joints: Joints, offsets: np.ndarray, limits: Limits) -> None:
        self._joints = joints
        self._offsets = offsets
        self._limits = limits
        self.now = 0.0
        """The time of the last reading, in seconds. It never goes back, even if the caller's clock does."""
        self.is_strained = np.zeros(len(joints.names), bool)
        """(J,) whether each motor is too hot, or was too heavily loaded when it last reported a load."""
        self._clock_offset: float | None = None
        self._recent_readings: deque[_PastReading] = deque()
        self._fault_start_times: dict[str, float] = {}
        """Since when each ongoing fault has lasted, by its message."""
        self._stop: SafetyStop | None = None

    def check(self, readings: JointState, now: float) -> np.ndarray | None:
        """Returns the positions (J,) with their offsets, or None if any of the readings is not a number."""
        self.require_running()
        self._advance_clock(now)
        require(isinstance(readings, JointState), "Give the joints as JointState(positions), with positions by name.")
        positions = self._positions(readings)
        loads = _numbers_by_name(readings.loads, "loads")
        temperatures = _numbers_by_name(readings.temperatures, "temperatures")

        are_numbers = [
            self._check_temperatures(temperatures),
            self._check_loads(loads),
            self._check_finite(positions, "A joint's reading"),
            self._check_finite(_imu_values(readings), "The IMU's reading"),
        ]
        if np.isfinite(positions).all():
            self._check_range(positions)
            self._check_speed(positions)
        return positions if all(are_numbers) else None

    def require_running(self) -> None:
        if self._stop:
            raise self._stop

    def stop(self, reason: str) -> NoReturn:
        self._stop = SafetyStop(f"Safety stop: {reason}")
        raise self._stop

    def stop_if_persistent(self, fault_is_present: bool, message: str) -> None:
        """Stops the arm once a fault has lasted for `patience` without a break."""
        if not fault_is_present:
            self._fault_start_times.pop(message, None)
            return
        start_time = self._fault_start_times.setdefault(message, self.now)
        if self.now - start_time >= self._limits.patience:
            self.stop(message)

    def _advance_clock(self, now: float) -> None:
        if not np.isfinite(now):
            self.stop(f"The time is {now}. Check the clock that stamps the readings.")
        if self._clock_offset is None:
            self._clock_offset = 0.0
        elif now + self._clock_offset < self.now:
            self._clock_offset = self.now + _RESTART_PAUSE - now
        self.now = now + self._clock_offset

    def _positions(self, readings: JointState) -> np.ndarray:
        names = self._joints.names
        positions = _numbers_by_name(readings.positions, "positions")
        missing = [name for name in names if name not in positions]
        require(not missing, f"There is no reading for {', '.join(missing)}. Give all of {', '.join(names)}.")
        return np.array([positions[name] for name in names]) + self._offsets

    def _check_finite(self, values: np.ndarray, subject: str, fix: str = "") -> bool:
        are_finite = bool(np.isfinite(values).all())
        self.stop_if_persistent(not are_finite, f"{subject} is not a number. Check the arm's cables and driver.{fix}")
        return are_finite

    def _check_temperatures(self, temperatures: Mapping[str, float]) -> bool:
        """Returns whether they are all numbers."""
        limit = self._limits.temperature
        for name, degrees in temperatures.items():
            if limit < degrees < np.inf:
                self.is_strained |= np.array(self._joints.names) == name
                self.stop(f"{name} is at {degrees:.0f} C, over the limit of {limit:g}. Let it cool.")
        values = np.array(list(temperatures.values()))
        return self._check_finite(values, "A temperature", " Leave out any that the arm does not measure.")

    def _check_loads(self, loads: Mapping[str, float]) -> bool:
        """Returns whether they are all numbers. An overload lasts until a number says that it has ended."""
        limit = self._limits.load
        reported = []
        for joint, name in enumerate(self._joints.names):
            if self._joints.is_gripper[joint]:
                continue
            if name in loads:
                reported.append(loads[name])
                if np.isfinite(loads[name]):
                    self.is_strained[joint] = abs(loads[name]) > limit
            message = f"{name} is over {limit:.0%} of its torque. Check what it is pushing on."
            self.stop_if_persistent(self.is_strained[joint], message)
        return self._check_finite(np.array(reported), "A load", " Leave out any that the arm does not measure.")

    def _check_range(self, positions: np.ndarray) -> None:
        low, high = self._joints.ranges.T
        overruns = self._joints.distances(positions, positions.clip(low, high))
        if overruns.max() > self._limits.overrun:
            worst = int(overruns.argmax())
            self.stop(
                f"{self._joints.names[worst]} reads {positions[worst]:.2f}, outside its range of {low[worst]:.2f} to "
                f"{high[worst]:.2f}. Check that the driver gives radians, and the arm's own calibration."
            )

    def _check_speed(self, positions: np.ndarray) -> None:
        """Measures the speed since the last reading, and since the newest that is at least `_SPEED_WINDOW` old."""
        recent = self._recent_readings
        while len(recent) > 1 and self.now - recent[1].time >= _SPEED_WINDOW:
            recent.popleft()
        for earlier in (recent[0], recent[-1]) if recent else ():
            speeds = self._joints.distances(positions, earlier.positions) / max(self.now - earlier.time, _SPEED_WINDOW)
            if speeds.max() > _RUNAWAY_FACTOR * self._limits.speed:
                fastest = self._joints.names[int(speeds.argmax())]
                self.stop(
                    f"{fastest} moved at {speeds.max():.1f} rad/s, over twice the limit of {self._limits.speed:g}. "
                    "Check its cable, that nothing hit the arm, and that its motor has power."
                )
        recent.append(_PastReading(self.now, positions))


def _numbers_by_name(values: Mapping[str, float], field: str) -> dict[str, float]:
    """A value of None counts as not a number."""
    try:
        return {name: np.array(value, float).item() for name, value in values.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"The JointState's {field} are {values!r}. Give one number for each joint, by name.") from error


def _imu_values(readings: JointState) -> np.ndarray:
    try:
        return np.array([] if readings.imu is None else readings.imu, float)
    except (TypeError, ValueError) as error:
        raise UserError(f"The JointState's imu is {readings.imu!r}. Give six numbers.") from error
