"""What the runtime needs of an arm."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from perception.runtime.frames import CameraFrame

Setting = Literal["part", "board in hand", "board on table"]


@dataclass(frozen=True)
class JointState:
    """By joint name. The limits on torque and temperature apply to the joints that report them."""

    positions: Mapping[str, float]
    """Radians, or metres for a slide, in the robot file's directions."""
    loads: Mapping[str, float] = field(default_factory=dict)
    """Torques, as shares of each motor's most."""
    temperatures: Mapping[str, float] = field(default_factory=dict)
    """Degrees Celsius."""
    imu: Sequence[float] | None = None
    """Acceleration (m/s^2) and spin (rad/s) in the tool's frame, for a policy that reads them."""


class Driver(ABC):
    """Its constructor connects, and moves nothing. A dry run never calls `write`."""

    simulated = False
    """Whether time passes only in `wait`."""

    @abstractmethod
    def read(self) -> JointState: ...

    @abstractmethod
    def write(self, targets: Mapping[str, float]) -> None:
        """Position targets, in the units of `read`. Joints that are not named stay as they are."""

    def frame(self) -> CameraFrame | None:
        """The newest frame of the driver's own camera, or None if there is none yet. Another thread calls it.

        Where it is not overridden, frames come from a webcam.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Disconnects, and leaves the arm holding its last targets."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, until: float) -> None:
        time.sleep(max(0.0, until - self.now()))

    def arrange(self, setting: Setting, board: Any = None) -> bool:
        """Whether the driver has set the scene itself, so that nobody needs to be asked."""
        return False

    def verdict(self) -> dict[str, Any] | None:
        """How the attempt ended, from a driver that knows the truth."""
        return None
