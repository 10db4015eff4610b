"""The safety filter, which every command passes on its way to the arm."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from perception.errors import UserError, require
from perception.formats.joint_logs import JointLogWriter
from perception.runtime.control.held_pose import MAX_AGE
from perception.runtime.drivers.base import JointState

# A joint stops the run at this multiple of the speed limit. Delayed commands arrive in bursts, so a healthy joint can
# exceed the limit itself.
_RUNAWAY_FACTOR = 2.0
_SPEED_WINDOW = 0.08  # Seconds over which speed is measured. Over less, one late reading would pass for speed.


class SafetyStop(UserError):
    """The arm must stop where it is, and stay stopped."""


@dataclass(frozen=True)
class Limits:
    """The safety limits. Angles are in radians, and for a sliding joint 5 cm count as one radian."""

    speed: float = 3.0
    """How fast the targets may move, in rad/s. A joint that is measured at twice this speed stops the run."""
    step: float = 0.3
    """How far a target may be from its joint's measured position."""
    margin: float = 0.03
    """How far targets stay inside the joints' ranges. No calibration is exact, and a range ends at a hard stop."""
    overrun: float = 0.25
    """How far a reading may be outside its joint's range."""
    load: float = 0.9
    """The fraction of its maximum torque that a motor may sustain. A gripper is exempt, since it holds by stalling."""
    temperature: float = 65.0
    """The highest temperature of a motor, in degrees Celsius."""
    patience: float = 1.0
    """Seconds for which a load may be too high, or a reading or a target may be not a number."""
    frame_age: float = 0.5
    """Seconds after which a frame is stale."""
    unseen: float = MAX_AGE
    """Seconds after which an occluded part is lost. It cannot be longer than in training, which is the default."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            message = f"The limit {name} is {value!r}. Give a number above 0."
            require(isinstance(value, int | float) and 0 <= value < np.inf, message)
            require(value > 0 or name == "margin", message)
        require(self.unseen <= MAX_AGE, f"The limit unseen is {self.unseen:g}. Give at most {MAX_AGE:g} seconds.")


@dataclass(frozen=True, eq=False)
class Joints:
    """What the safety filter needs to know of the arm's J joints."""

    names: Sequence[str]
    ranges: np.ndarray
    """(J, 2) the lowest and highest positions."""
    units: np.ndarray
    """(J,) the travel that `Limits` counts as one radian: 1 for a hinge, and `SLIDE_UNIT` metres for a slide."""
    is_gripper: np.ndarray
    """(J,) whether each joint is a gripper."""


class _PastReading(NamedTuple):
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
        self.positions: np.ndarray | None = None
        """(J,) the last valid positions."""
        self.targets: np.ndarray | None = None
        """(J,) the last targets that were allowed."""
        self._offsets = np.array([offsets.get(name, 0.0) for name in joints.names])
        self._now = 0.0
        self._is_holding = False
        self._reading_is_invalid = False
        self._recent_readings: deque[_PastReading] = deque()
        self._fault_start_times: dict[str, float] = {}
        """Since when each ongoing fault has lasted, by its message."""
        self._stop: SafetyStop | None = None
        self._log: JointLogWriter | None = None

    def log_to(self, path: Path | None) -> None:
        """Closes the present joint log, and starts a new one unless `path` is None."""
        if self._log:
            self._log.close()
        self._log = JointLogWriter(path, self.joints.names) if path else None

    def check_state(self, readings: JointState, now: float) -> np.ndarray | None:
        """Checks the readings, and returns the positions (J,), or None if one of them is not a number.

        Raises a SafetyStop if a limit is broken, and at every call after that.
        """
        if self._stop:
            raise self._stop
        self._now = now
        positions = self._model_positions(readings)
        self._reading_is_invalid = not np.isfinite(positions).all()
        self._check_temperatures(readings.temperatures)
        self._check_loads(readings.loads)
        self._stop_if_persistent(
            self._reading_is_invalid, "A joint's reading is not a number. Check the arm's cables and its driver."
        )
        if self._reading_is_invalid:
            return None
        self._check_range(positions)
        self._check_speed(positions)
        self.positions = positions
        return positions

    def limit_targets(self, desired: np.ndarray | None, period: float) -> dict[str, float]:
        """Returns the driver's targets for the next `period` seconds, as near to `desired` (J,) as is safe.

        The arm holds still if `desired` is None or not finite, or if the last reading was not.
        """
        desired_is_invalid = desired is not None and not np.isfinite(desired).all()
        self._stop_if_persistent(
            desired_is_invalid, "The targets are not numbers. Export the policy again, and check the calibration."
        )
        if self.positions is None or self._reading_is_invalid or desired is None or desired_is_invalid:
            driver_targets = self.hold()
        else:
            self.targets = self._limited(desired, self.positions, period)
            self._is_holding = False
            driver_targets = self._driver_targets()
        self._write_log()
        return driver_targets

    def within_range(self, positions: np.ndarray) -> np.ndarray:
        """Clips positions (..., J) to the joints' ranges, less the margin."""
        low, high = self.joints.ranges.T
        margins = np.minimum(self.limits.margin * self.joints.units, (high - low) / 2)
        return positions.clip(low + margins, high - margins)

    def hold(self) -> dict[str, float]:
        """Returns the driver's targets that keep the arm where it was when it began to hold, and keep its grip.

        They do not follow the readings, or the arm would sink under its own weight.
        """
        if not self._is_holding and self.positions is not None:
            last_targets = self.positions if self.targets is None else self.targets
            self.targets = np.where(self.joints.is_gripper, last_targets, self.positions)
            self._is_holding = True
        return self._driver_targets()

    def _limited(self, desired: np.ndarray, positions: np.ndarray, period: float) -> np.ndarray:
        """Clips targets (J,) to the ranges, then to the speed limit, and last to the step limit."""
        targets = self.within_range(desired)

        last_targets = positions if self.targets is None else self.targets
        max_travel = self.limits.speed * period * self.joints.units
        lowest = np.minimum(positions, last_targets) - max_travel
        highest = np.maximum(positions, last_targets) + max_travel
        targets = targets.clip(lowest, highest)

        max_step = self.limits.step * self.joints.units
        return targets.clip(positions - max_step, positions + max_step)

    def _model_positions(self, readings: JointState) -> np.ndarray:
        names = self.joints.names
        require(isinstance(readings, JointState), "Give the joints as JointState(positions), with positions by name.")
        missing = [name for name in names if name not in readings.positions]
        require(not missing, f"There is no reading for {', '.join(missing)}. Give all of {', '.join(names)}.")
        return np.array([readings.positions[name] for name in names], float) + self._offsets

    def _driver_targets(self) -> dict[str, float]:
        if self.targets is None:
            return {}
        return dict(zip(self.joints.names, (self.targets - self._offsets).tolist(), strict=True))

    def _write_log(self) -> None:
        if not self._log or self.targets is None or self.positions is None:
            return
        positions = np.full_like(self.positions, np.nan) if self._reading_is_invalid else self.positions
        self._log.add(self._now, self.targets, positions)

    def _is_gripper(self, name: str) -> bool:
        names = list(self.joints.names)
        return name in names and bool(self.joints.is_gripper[names.index(name)])

    def _check_temperatures(self, temperatures: Mapping[str, float]) -> None:
        limit = self.limits.temperature
        for name, degrees in temperatures.items():
            if degrees > limit:
                if self._is_gripper(name):  # Squeezing is what heats it, so `hold` must not keep its last target.
                    self.targets = None
                    self._is_holding = False
                self._raise_stop(f"{name} is at {degrees:.0f} C, over the limit of {limit:g}. Let it cool.")

    def _check_loads(self, loads: Mapping[str, float]) -> None:
        limit = self.limits.load
        for name, is_gripper in zip(self.joints.names, self.joints.is_gripper, strict=True):
            overloaded = not is_gripper and abs(loads.get(name, 0)) > limit
            self._stop_if_persistent(
                overloaded, f"{name} is over {limit:.0%} of its torque. Check what it is pushing on."
            )

    def _check_range(self, positions: np.ndarray) -> None:
        low, high = self.joints.ranges.T
        overruns = np.abs(positions - positions.clip(low, high)) / self.joints.units
        if overruns.max() > self.limits.overrun:
            worst = int(overruns.argmax())
            self._raise_stop(
                f"{self.joints.names[worst]} reads {positions[worst]:.2f}, outside its range of {low[worst]:.2f} to "
                f"{high[worst]:.2f}. Check that the driver gives radians, and the arm's own calibration."
            )

    def _check_speed(self, positions: np.ndarray) -> None:
        """Measures the speed since the newest reading that is at least `_SPEED_WINDOW` old."""
        recent = self._recent_readings
        while len(recent) > 1 and self._now - recent[1].time >= _SPEED_WINDOW:
            recent.popleft()
        if recent and self._now - recent[0].time >= _SPEED_WINDOW:
            elapsed = self._now - recent[0].time
            speeds = np.abs(positions - recent[0].positions) / self.joints.units / elapsed
            if speeds.max() > _RUNAWAY_FACTOR * self.limits.speed:
                self.positions = positions  # Holding at the previous positions would fling the arm back.
                fastest = self.joints.names[int(speeds.argmax())]
                self._raise_stop(
                    f"{fastest} moved at {speeds.max():.1f} rad/s, over twice the limit of {self.limits.speed:g}. "
                    "Check that nothing hit the arm, and that its motor has power."
                )
        recent.append(_PastReading(self._now, positions))

    def _stop_if_persistent(self, fault_is_present: bool, message: str) -> None:
        """Stops the arm once a fault has lasted for `patience` without a break."""
        if not fault_is_present:
            self._fault_start_times.pop(message, None)
            return
        start_time = self._fault_start_times.setdefault(message, self._now)
        if self._now - start_time >= self.limits.patience:
            self._raise_stop(message)

    def _raise_stop(self, reason: str) -> NoReturn:
        self._stop = SafetyStop(f"Safety stop: {reason}")
        raise self._stop
