"""What a user says about their cell. Whatever is left out is worked out from the robot's file and the part."""

from dataclasses import dataclass, field, fields
from math import inf
from pathlib import Path

from perception.errors import require
from perception.formats.configs import build, check_bounds

Point = tuple[float, float, float]
Range = tuple[float, float]
MAX_DELAY = 0.5
"""Seconds, of a command or a joint reading."""


@dataclass(frozen=True)
class ServoConfig:
    """Replaces what the robot's file says. For a slide, read metres for radians and newtons for newton metres."""

    kp: float | None = None
    """N m for each radian of error."""
    kd: float | None = None
    """N m s/rad. It shares the torque limit with `gain`."""
    torque_limit: float | None = None
    """N m, at a stall."""
    damping: float | None = None
    """N m s/rad, with the motor's back EMF. The torque that is left falls to zero at torque_limit / damping."""
    armature: float | None = None
    """kg m^2: the rotor's inertia, as the joint feels it."""
    friction: float | None = None
    """N m, whatever the load."""
    load_friction: float | None = None
    """More friction, as a share of the torques that meet in the gears."""
    stiction: float | None = None
    """The share by which both are greater at rest. It fades with speed, to a third at 1 rad/s."""
    delay: float | None = None
    """Seconds."""

    def __post_init__(self) -> None:
        check_bounds(self, 1e-6, 1e7, "kp", "torque_limit")
        check_bounds(self, 0, 1e6, "kd", "damping", "armature", "friction")
        check_bounds(self, 0, 1, "load_friction")
        check_bounds(self, 0, 10, "stiction")
        check_bounds(self, 0, MAX_DELAY, "delay")


SERVO_KEYS = tuple(key.name for key in fields(ServoConfig))


@dataclass(frozen=True)
class Mount:
    """Where the camera is. Without a position it faces the arm from above, near enough to see the part well."""

    link: str | None = None
    """The link that carries it, in whose frame the points then are. Without one, it is fixed in the base frame."""
    position: Point | None = None
    looks_at: Point | None = None
    """A point on its optical axis. For a fixed camera, the middle of the region by default."""
    up: Point = (0.0, 0.0, 1.0)
    """Roughly, the direction that is up in the image."""

    def __post_init__(self) -> None:
        require(
            self.link is None or (self.position and self.looks_at),
            "link is set, so the camera needs a position and a looks_at, in that link's frame.",
        )
        require(self.position or not self.looks_at, "looks_at is set, but position is not. Give both.")


@dataclass(frozen=True)
class WorkcellConfig:
    """Metres, in the robot's base frame, whose z axis is up."""

    robot: Path | None = None
    """An MJCF or URDF file. Without it, a built-in arm."""
    tool: str | None = None
    """The site or link at the arm's working end. By default it is found by its name."""
    gripper: str | None = None
    """The joint that drives the jaws. By default it is found by its name."""
    home: dict[str, float] = field(default_factory=dict)
    """Where joints start. By default, the file's keyframe `home`, or else a pose above the region."""
    actuators: dict[str, dict[str, float]] = field(default_factory=dict)
    """Keys of a servo, by joint name or for `all`."""
    control_hz: float | None = None
    """The rate at which the robot takes targets. It is the default of task.control_hz."""
    mount: Mount = field(default_factory=Mount)
    imu: bool = False
    """Whether the policy reads an IMU at the tool."""
    table_height: float = 0.0
    uses_table: bool = False
    """Whether a part that is seen near the table is set on it, which fixes its distance from the camera."""
    region: tuple[Range, Range] | None = None
    """The ranges of x and y in which the part's centre lies. By default, one that is in reach and in view."""
    part_mass: float | None = None
    """Kilograms. By default, that of a light print: 400 kg/m^3 over the part's convex pieces."""
    friction: float = 0.8
    """Between the jaws and the part. The table's is half of it."""

    def __post_init__(self) -> None:
        check_bounds(self, 10, 100, "control_hz")
        check_bounds(self, -5, 5, "table_height")
        check_bounds(self, 1e-4, inf, "part_mass")
        check_bounds(self, 0.01, 5, "friction")
        for low, high in self.region or ():
            require(-5 <= low <= high <= 5, f"region holds {[low, high]}. Give [[x, x], [y, y]] in metres, low first.")
        for joint, values in self.actuators.items():
            build(ServoConfig, values, f"actuators.{joint}")
