"""The safety limits, the joints that they apply to, and the error that breaking one raises."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perception.errors import UserError, require
from perception.runtime.control.held_pose import MAX_AGE


class SafetyStop(UserError):
    """The arm must stop where it is, and stay stopped."""


@dataclass(frozen=True)
class Limits:
    """The safety limits. Angles are in radians, and for a sliding joint 5 cm count as one radian."""

    speed: float = 3.0
    """How fast the targets may move, in rad/s. A joint that is measured at twice this speed stops the run."""
    step: float = 0.3
    """How far a target may be from its joint's last trusted position."""
    margin: float = 0.03
    """How far targets stay inside the joints' ranges. No calibration is exact, and a range ends at a hard stop."""
    overrun: float = 0.25
    """How far a reading may be outside its joint's range."""
    load: float = 0.9
    """The fraction of its maximum torque that a motor may sustain. A gripper is exempt, since it holds by stalling."""
    temperature: float = 65.0
    """The highest temperature of a motor, in degrees Celsius."""
    patience: float = 1.0
    """Seconds for which a load may be too high, a joint may be stuck, or a reading or a target may be unusable."""
    frame_age: float = 0.5
    """Seconds after which a frame is stale."""
    unseen: float = MAX_AGE
    """Seconds after which an occluded part is lost. It cannot be longer than in training, which is the default."""
    timeout: float = 2.0
    """Seconds that the `sim2real` command waits for a call to the driver. A loop of your own makes those itself."""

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

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """How far apart (..., J) two sets of positions (..., J) are, in the radians of `Limits`."""
        return np.abs(first - second) / self.units
