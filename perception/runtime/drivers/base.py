"""The interface between the runtime and an arm."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from perception.formats.outcomes import VerdictRecord
from perception.runtime.frames import CameraFrame

Setting = Literal["part", "board in hand", "board on table"]
"""What the scene must hold next: the part for an attempt, or the board for a hand-eye calibration."""


@dataclass(frozen=True)
class JointState:
    """One reading of the arm, by joint name. The limits on torque and temperature apply to joints that report them."""

    positions: Mapping[str, float]
    """Radians, or metres for a sliding joint, in the robot file's directions."""
    loads: Mapping[str, float] = field(default_factory=dict)
    """Torques, as fractions of each motor's maximum."""
    temperatures: Mapping[str, float] = field(default_factory=dict)
    """Degrees Celsius."""
    imu: Sequence[float] | None = None
    """Linear acceleration (m/s^2) and angular velocity (rad/s) in the tool's frame, for a policy that reads them."""
    ranges: Sequence[float] | None = None
    """A scanner's metres from left to right, for a policy that reads them. 0 or inf is no return, and NaN a failure."""


class Driver(ABC):
    """A position-controlled arm. The constructor connects, and moves nothing. A dry run never calls `write`."""

    simulated = False
    """Whether the arm is simulated, so that time passes only in `wait`."""

    @abstractmethod
    def read(self) -> JointState:
        """Measures the joints."""

    @abstractmethod
    def write(self, targets: Mapping[str, float]) -> None:
        """Sends position targets, in the units of `read`. Joints that are not named keep their targets."""

    def frame(self) -> CameraFrame | None:
        """Returns the newest frame of the driver's own camera, or None if there is none yet.

        It is called from another thread. If a driver does not override it, frames come from a webcam.
        """
        return None

    def more_frames(self) -> Sequence[CameraFrame | None]:
        """As `frame`, for each camera after the first, if a pixel policy has several."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Disconnects, and leaves the arm holding its last targets."""

    def now(self) -> float:
        """The time in seconds, on the clock that stamps the frames."""
        return time.monotonic()

    def wait(self, until: float) -> None:
        """Returns once `now` has reached `until`."""
        time.sleep(max(0.0, until - self.now()))

    def arrange(self, setting: Setting, board: Any = None) -> bool:
        """Sets up the scene, if the driver can, and returns whether it did. Otherwise the operator is asked to.

        `board` is the calibration board of `perception.rig`, for a setting that has one.
        """
        return False

    def verdict(self) -> VerdictRecord | None:
        """Returns whether the attempt succeeded, if the driver knows the ground truth."""
        return None
