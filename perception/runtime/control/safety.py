"""The limits that stand between any command and the arm."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import UserError, require
from perception.formats.joint_logs import JointLogWriter
from perception.runtime.control.held_pose import MAX_AGE
from perception.runtime.drivers.base import JointState

_RUNAWAY = 2.0  # Times the speed limit. Late commands arrive in bunches, so a healthy joint can pass the limit itself.
_SPEED_WINDOW = 0.08  # Seconds. Over less, one late reading would look like speed.


class SafetyStop(UserError):
    """The arm must stop where it is, and stay stopped."""


@dataclass(frozen=True)
class Limits:
    """Radians. For a slide, 5 cm count as one."""

    speed: float = 3.0
    """A second, for the targets. A joint that is measured at twice this stops the run."""
    step: float = 0.3
    """By which a target may lead its joint."""
    margin: float = 0.03
    """By which targets stay inside the joints' ranges. No calibration is exact, and a range ends at a hard stop."""
    overrun: float = 0.25
    """By which a reading may be outside its joint's range."""
    load: float = 0.9
    """Share of a motor's most torque. A gripper is exempt, since it holds by stalling."""
    temperature: float = 65.0
    """Degrees Celsius."""
    patience: float = 1.0
    """Seconds for which a load may be too high, or a reading or a target not a number."""
    frame_age: float = 0.5
    """Seconds after which a frame is stale."""
    unseen: float = MAX_AGE
    """Seconds after which a hidden part is lost. It cannot be longer than in training, which is the default."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            usable = isinstance(value, int | float) and 0 <= value < np.inf and (value or name == "margin")
            require(usable, f"The limit {name} is {value!r}. Give a number above 0.")
        require(self.unseen <= MAX_AGE, f"The limit unseen is {self.unseen:g}. Give at most {MAX_AGE:g} seconds.")


@dataclass(frozen=True, eq=False)
class Joints:
    names: Sequence[str]
    ranges: np.ndarray
    """(J, 2)"""
    units: np.ndarray
    """(J,) what counts as a radian of each."""
    grips: np.ndarray
    """(J,) bool."""


class SafetyFilter:
    """`sense` and `allow` take turns. Between them, positions are the model's: readings plus `offsets`."""

    def __init__(self, joints: Joints, offsets: Mapping[str, float], limits: Limits) -> None:
        self.joints, self.limits = joints, limits
        self._offsets = np.array([offsets.get(name, 0.0) for name in joints.names])
        self.positions: np.ndarray | None = None
        """(J,) the last that were numbers."""
        self.targets: np.ndarray | None = None
        """(J,) the last that were allowed."""
        self._recent: deque[tuple[float, np.ndarray]] = deque()
        self._troubles: dict[str, float] = {}
        self._now, self._holding, self._blind = 0.0, False, False
        self._stop: SafetyStop | None = None
        self._log: JointLogWriter | None = None

    def log_to(self, path: Path | None) -> None:
        """Starts a joint log, and ends any other."""
        if self._log:
            self._log.close()
        self._log = JointLogWriter(path, self.joints.names) if path else None

    def sense(self, readings: JointState, now: float) -> np.ndarray | None:
        """The positions (J,), or None if one is not a number."""
        if self._stop:
            raise self._stop
        names, limits, self._now = self.joints.names, self.limits, now
        require(isinstance(readings, JointState), "Give the joints as Readings(positions), with positions by name.")
        missing = [name for name in names if name not in readings.positions]
        require(not missing, f"There is no reading for {', '.join(missing)}. Give all of {', '.join(names)}.")
        positions = np.array([readings.positions[name] for name in names], float) + self._offsets
        self._blind = not np.isfinite(positions).all()
        for name, degrees in readings.temperatures.items():
            if degrees > limits.temperature:
                if name in names and self.joints.grips[list(names).index(name)]:  # Its grip is what heats it.
                    self.targets, self._holding = None, False
                self._halt(f"{name} is at {degrees:.0f} C, over the limit of {limits.temperature:g}. Let it cool.")
        for name, grips in zip(names, self.joints.grips, strict=True):
            strained = not grips and abs(readings.loads.get(name, 0)) > limits.load
            self._endure(strained, f"{name} is over {limits.load:.0%} of its torque. Check what it is pushing on.")
        self._endure(self._blind, "A joint's reading is not a number. Check the arm's cables and its driver.")
        if self._blind:
            return None
        self._check_motion(positions)
        self.positions = positions
        return positions

    def allow(self, wanted: np.ndarray | None, period: float) -> dict[str, float]:
        """Targets for the driver, for the next `period` seconds, as near `wanted` (J,) as is safe. None holds still."""
        lost = wanted is not None and not np.isfinite(wanted).all()
        self._endure(lost, "The targets are not numbers. Export the policy again, and check the calibration.")
        if self.positions is None or wanted is None or lost or self._blind:
            targets = self.hold()
        else:
            limits, units, here = self.limits, self.joints.units, self.positions
            last, stride = here if self.targets is None else self.targets, limits.speed * period * units
            wanted = self.within_range(wanted).clip(np.minimum(here, last) - stride, np.maximum(here, last) + stride)
            self.targets, self._holding = wanted.clip(here - limits.step * units, here + limits.step * units), False
            targets = self._for_driver()
        if self._log and self.targets is not None and self.positions is not None:
            self._log.add(self._now, self.targets, self.positions + (np.nan if self._blind else 0))
        return targets

    def within_range(self, positions: np.ndarray) -> np.ndarray:
        low, high = self.joints.ranges.T
        margins = np.minimum(self.limits.margin * self.joints.units, (high - low) / 2)
        return positions.clip(low + margins, high - margins)

    def hold(self) -> dict[str, float]:
        """Targets that keep the arm where it was when it began to hold, and keep its grip.

        They do not follow the readings, or the arm would sink under its own weight.
        """
        if not self._holding and self.positions is not None:
            last = self.positions if self.targets is None else self.targets
            self.targets, self._holding = np.where(self.joints.grips, last, self.positions), True
        return self._for_driver()

    def _for_driver(self) -> dict[str, float]:
        if self.targets is None:
            return {}
        return dict(zip(self.joints.names, (self.targets - self._offsets).tolist(), strict=True))

    def _check_motion(self, positions: np.ndarray) -> None:
        joints, limits, recent = self.joints, self.limits, self._recent
        outside = np.abs(positions - positions.clip(*joints.ranges.T)) / joints.units
        if outside.max() > limits.overrun:
            at = int(outside.argmax())
            self._halt(
                f"{joints.names[at]} reads {positions[at]:.2f}, outside its range of {joints.ranges[at, 0]:.2f} to "
                f"{joints.ranges[at, 1]:.2f}. Check that the driver gives radians, and the arm's own calibration."
            )
        while len(recent) > 1 and self._now - recent[1][0] >= _SPEED_WINDOW:
            recent.popleft()
        if recent and self._now - recent[0][0] >= _SPEED_WINDOW:
            speeds = np.abs(positions - recent[0][1]) / joints.units / (self._now - recent[0][0])
            if speeds.max() > _RUNAWAY * limits.speed:
                self.positions = positions  # Or holding would fling it back.
                self._halt(
                    f"{joints.names[int(speeds.argmax())]} moved at {speeds.max():.1f} rad/s, over twice the limit of "
                    f"{limits.speed:g}. Check that nothing hit the arm, and that its motor has power."
                )
        recent.append((self._now, positions))

    def _endure(self, present: bool, trouble: str) -> None:
        if not present:
            self._troubles.pop(trouble, None)
        elif self._now - self._troubles.setdefault(trouble, self._now) >= self.limits.patience:
            self._halt(trouble)

    def _halt(self, reason: str) -> None:
        self._stop = SafetyStop(f"Safety stop: {reason}")
        raise self._stop
