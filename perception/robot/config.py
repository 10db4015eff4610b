"""The user's description of a workcell. What it leaves out is derived from the robot's file and the part."""

from dataclasses import dataclass, field, fields
from math import inf
from pathlib import Path
from typing import Literal

from perception.errors import require
from perception.formats.cameras import check_plausible
from perception.formats.configs import build, check_bounds
from perception.geometry.camera import Camera

Point = tuple[float, float, float]
Range = tuple[float, float]

MAX_DELAY = 0.5
"""The longest delay of a command or a joint reading that can be simulated, in seconds."""


@dataclass(frozen=True)
class ServoConfig:
    """Overrides for one joint's servo. A key that is None keeps the value in the robot's file.

    The units are those of a hinge. For a slide joint, read metres for radians and newtons for newton metres.
    """

    kp: float | None = None
    """The position gain, in N m/rad."""
    kd: float | None = None
    """The velocity gain, in N m s/rad. The torque limit applies to the sum of the kp and kd terms."""
    torque_limit: float | None = None
    """The stall torque, in N m."""
    damping: float | None = None
    """Viscous damping with the motor's back EMF, in N m s/rad. The no-load speed is torque_limit / damping."""
    armature: float | None = None
    """The rotor's inertia reflected to the joint, in kg m^2."""
    friction: float | None = None
    """Coulomb friction that does not depend on the load, in N m."""
    load_friction: float | None = None
    """Further friction, as a fraction of the motor and load torques that meet in the gears."""
    stiction: float | None = None
    """The fraction by which both kinds of friction are greater at rest. It decays with speed, to a third at 1 rad/s."""
    delay: float | None = None
    """The time from a command until the servo acts on it, in seconds."""

    def __post_init__(self) -> None:
        check_bounds(self, 1e-6, 1e7, "kp", "torque_limit")
        check_bounds(self, 0, 1e6, "kd", "damping", "armature", "friction")
        check_bounds(self, 0, 1, "load_friction")
        check_bounds(self, 0, 10, "stiction")
        check_bounds(self, 0, MAX_DELAY, "delay")


SERVO_KEYS = tuple(key.name for key in fields(ServoConfig))


@dataclass(frozen=True)
class Mount:
    """Where the camera is mounted. Without a position, it faces the arm from above, near enough to resolve the part."""

    link: str | None = None
    """The link that carries the camera, in whose frame the points below are. Without it, they are in the base frame."""
    position: Point | None = None
    looks_at: Point | None = None
    """A point on the optical axis. For a fixed camera, the default is the middle of the region."""
    up: Point = (0.0, 0.0, 1.0)
    """Roughly, the direction that is up in the image."""

    def __post_init__(self) -> None:
        if self.link is not None:
            require(
                self.position is not None and self.looks_at is not None,
                "link is set, so the camera needs a position and a looks_at, in that link's frame.",
            )
        if self.looks_at is not None:
            require(self.position is not None, "looks_at is set, but position is not. Give both.")


@dataclass(frozen=True)
class FurtherMount(Mount):
    """A camera besides the first. Only policies and encoders that read pixels use it."""

    camera: Camera | None = None
    """Its width, height, fx, fy, cx, cy and distortion. The default is the first camera's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.position is not None, "position is missing. Each further camera needs one.")
        if self.camera is not None:
            sizes = (self.camera.width, self.camera.height, self.camera.fx, self.camera.fy)
            require(min(sizes) > 0, "camera needs a width, a height, an fx and an fy above 0.")
            check_plausible(self.camera, "camera")


@dataclass(frozen=True)
class ScannerConfig(Mount):
    """A planar range scanner, mounted as a camera is. Its beams fan out from left to right, across `up`."""

    beams: int = 16
    span_deg: float = 40.0
    max_range: float = 1.0
    """In metres."""
    noise: float = 0.005
    """The largest standard deviation of a range, and the largest bias of them all, in metres."""
    miss_prob: float = 0.05
    """The largest probability that a beam has no return."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.position is not None, "position is missing. The scanner needs one.")
        check_bounds(self, 1, 256, "beams")
        check_bounds(self, 0, 360, "span_deg")
        check_bounds(self, 0.01, 20, "max_range")
        check_bounds(self, 0, 1, "noise", "miss_prob")


@dataclass(frozen=True)
class SensorConfig:
    """What a policy reads besides the joints' positions and the cameras' colour. Each episode draws its own noise."""

    loads: bool = False
    """The size of each servo's torque, as a fraction of its limit."""
    load_noise: float = 0.03
    """The largest standard deviation of a load, and its largest bias."""
    load_gain_error: float = 0.25
    """The largest relative error of a load."""
    scanner: ScannerConfig | None = None
    depth: bool = False
    """For a pixel policy: the first camera's depth where it sees the part. The encoder need not read depth."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "load_noise", "load_gain_error")


@dataclass(frozen=True)
class WorkcellConfig:
    """The arm, the table and the camera. Lengths are in metres, in the robot's base frame, whose z axis is up."""

    robot: Path | None = None
    """An MJCF or URDF file. Without it, a built-in arm is used."""
    tool: str | None = None
    """The site or link of the end effector. By default it is recognized by its name."""
    gripper: str | None = None
    """The joint that drives the jaws. By default it is recognized by its name."""
    home: dict[str, float] = field(default_factory=dict)
    """Start positions by joint name. The default is the file's keyframe `home`, or else a pose above the region."""
    servo: Literal["auto", "file", "sts3215_7v4", "sts3215_12v"] = "auto"
    """Known servos' settings, in place of the file's. `auto` takes them for an SO-101 whose file has no real gains."""
    actuators: dict[str, dict[str, float]] = field(default_factory=dict)
    """Keys of `ServoConfig`, by joint name or for `all` joints."""
    control_hz: float | None = None
    """The rate at which the robot takes joint targets. It is the default of task.control_hz."""
    mount: Mount = field(default_factory=Mount)
    more_mounts: tuple[FurtherMount, ...] = ()
    """Further cameras, for `--observation pixels`. `mount` is camera 0."""
    imu: bool = False
    """Whether the policy reads an IMU at the tool."""
    table_height: float = 0.0
    uses_table: bool = False
    """Whether pose estimates near the table are projected onto it, which corrects their distance from the camera."""
    region: tuple[Range, Range] | None = None
    """The ranges of x and y in which the part's centre lies. The default is a region in reach and in view."""
    part_mass: float | None = None
    """In kilograms. The default is that of a light 3D print: 400 kg/m^3 over the part's convex pieces."""
    friction: float = 0.8
    """The coefficient of friction between the jaws and the part. Between the table and the part it is half of this."""
    sensors: SensorConfig = field(default_factory=SensorConfig)

    def __post_init__(self) -> None:
        check_bounds(self, 10, 100, "control_hz")
        check_bounds(self, -5, 5, "table_height")
        check_bounds(self, 1e-4, inf, "part_mass")
        check_bounds(self, 0.01, 5, "friction")
        if self.region is not None:
            for low, high in self.region:
                require(
                    -5 <= low <= high <= 5, f"region holds {[low, high]}. Give [[x, x], [y, y]] in metres, low first."
                )
        for joint, overrides in self.actuators.items():
            build(ServoConfig, overrides, f"actuators.{joint}")
