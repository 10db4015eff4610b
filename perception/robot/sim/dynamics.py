"""What differs from one episode to the next, and by how much."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.configs import check_bounds
from perception.robot.config import MAX_DELAY, Range

Dynamics = dict[str, np.ndarray]
"""(N, J) for a parameter of each joint, and (N, 1) for the others."""


class Parameter(NamedTuple):
    nominal: float
    widest: Range
    """As far as adaptive randomization goes, and a sweep."""
    scope: Literal["joint", "cell", "contact", "imu"]


def _factor(usual: Range, widest: Range, scope: Any = "joint") -> Any:
    return field(default=usual, metadata={"parameter": Parameter(1.0, widest, scope)})


def _amount(usual: float, widest: float, scope: Any = "cell") -> Any:
    return field(default=(0.0, usual), metadata={"parameter": Parameter(0.0, (0.0, widest), scope)})


@dataclass(frozen=True)
class Ranges:
    """Those around 1 multiply the model's own value. Each joint, with its link, draws its own."""

    link_mass: Range = _factor((0.85, 1.15), (0.4, 2.0))
    link_inertia: Range = _factor((0.8, 1.25), (0.3, 3.0))
    """Besides what the mass does to it."""
    link_centre: Range = _amount(0.003, 0.02, "joint")
    """Metres that the centre of mass moves, in a random direction."""
    part_mass: Range = _factor((0.5, 2.0), (0.1, 8.0), "contact")
    part_size: Range = _factor((0.95, 1.05), (0.8, 1.2), "contact")
    contact_friction: Range = _factor((0.6, 1.3), (0.15, 2.0), "contact")
    kp: Range = _factor((0.7, 1.3), (0.1, 2.0))
    damping: Range = _factor((0.7, 1.4), (0.2, 3.0))
    armature: Range = _factor((0.8, 1.25), (0.5, 3.0))
    joint_friction: Range = _factor((0.5, 2.0), (0.0, 8.0))
    """Both the constant and the load-dependent part."""
    strength: Range = _factor((0.75, 1.1), (0.2, 1.5))
    """The torque limit."""
    derating: Range = _amount(0.2, 0.7, "joint")
    """The share of strength that a hot motor loses. Motors start at any heat, and warm with their torque."""
    deadband: Range = _amount(0.002, 0.02, "joint")
    """Radians by which a command must change before the servo follows."""
    backlash: Range = _amount(0.005, 0.03, "joint")
    """Radians of play each way, between the encoder and the link."""
    action_delay: Range = _amount(0.08, 0.2)
    """Seconds, added to the servos' own. It may be negative where they have one."""
    action_jitter: Range = _amount(0.005, 0.05)
    """The most that a delay differs from step to step, either way, in seconds. Likewise for the two below."""
    joint_delay: Range = _amount(0.01, 0.1)
    joint_jitter: Range = _amount(0.003, 0.03)
    joint_noise: Range = _amount(0.001, 0.02)
    """Standard deviation of a reading, radians."""
    joint_resolution: Range = _amount(0.0016, 0.02)
    """Radians in a count of the encoder."""
    camera_delay: Range = _amount(0.1, 0.5)
    camera_jitter: Range = _amount(0.03, 0.2)
    dropped_frames: Range = _amount(0.1, 0.7)
    """The chance that a frame is lost."""
    hand_eye_shift: Range = _amount(0.003, 0.02)
    """Metres by which the camera's calibrated pose is wrong."""
    hand_eye_turn: Range = _amount(0.005, 0.05)
    """Radians, likewise."""
    push: Range = _amount(0.2, 1.5)
    """A shove on the hand about once a second, over the weight of the moving links."""
    imu_noise: Range = _amount(0.01, 0.1, "imu")
    """Standard deviation in rad/s, and ten times that in m/s^2."""
    imu_drift: Range = _amount(0.01, 0.1, "imu")
    """How far its bias wanders in a second, in the same units."""

    def __post_init__(self) -> None:
        check_bounds(self, -MAX_DELAY, 100, *PARAMETERS)
        check_bounds(self, 0, 100, *(name for name in PARAMETERS if name != "action_delay"))
        check_bounds(self, 0.01, 100, "link_mass", "link_inertia", "part_mass", "kp", "armature", "strength")
        check_bounds(self, 0.01, 100, "contact_friction")
        check_bounds(self, 0, 0.95, "derating", "dropped_frames")
        check_bounds(self, -MAX_DELAY, MAX_DELAY, "action_delay", "joint_delay", "joint_jitter")
        check_bounds(self, *PARAMETERS["part_size"].widest, "part_size")


PARAMETERS: dict[str, Parameter] = {key.name: key.metadata["parameter"] for key in fields(Ranges)}
NOMINAL = Ranges(**{name: (parameter.nominal,) * 2 for name, parameter in PARAMETERS.items()})

SERVO_MULTIPLIERS: dict[str, str] = {
    "kp": "kp",
    "kd": "kp",
    "torque_limit": "strength",
    "damping": "damping",
    "armature": "armature",
    "friction": "joint_friction",
    "load_friction": "joint_friction",
}
"""For each servo setting, the randomization parameter that scales it."""


@dataclass(frozen=True)
class RandomizationConfig:
    mode: Literal["none", "fixed", "adaptive"] = "none"
    """`adaptive` starts at `ranges`, and then moves each bound by how the policy does there."""
    ranges: Ranges = field(default_factory=Ranges)
    trials: int = 20
    """Episodes at a bound before it moves."""
    widen_at: float = 0.8
    """The share of them that must succeed."""
    narrow_at: float = 0.5

    def __post_init__(self) -> None:
        check_bounds(self, 1, 100_000, "trials")
        check_bounds(self, 0, 1, "widen_at", "narrow_at")
        require(self.narrow_at < self.widen_at, f"narrow_at is {self.narrow_at}. It must be below widen_at.")

    @property
    def usual(self) -> Ranges:
        return NOMINAL if self.mode == "none" else self.ranges


def active_parameters(touches: bool, imu: bool) -> list[str]:
    """The parameters that have an effect."""
    scopes = {"joint", "cell", *["contact"] * touches, *["imu"] * imu}
    return [name for name, parameter in PARAMETERS.items() if parameter.scope in scopes]


def draw(bounds: np.ndarray, joints: int, rng: np.random.Generator) -> Dynamics:
    """Within `bounds` (N, P, 2), in the order of PARAMETERS."""
    values = bounds[..., :1] + (bounds[..., 1:] - bounds[..., :1]) * rng.random((*bounds.shape[:2], joints))
    return {
        name: values[:, at, : joints if parameter.scope == "joint" else 1]
        for at, (name, parameter) in enumerate(PARAMETERS.items())
    }


def as_bounds(ranges: Ranges) -> np.ndarray:
    """(P, 2)."""
    return np.array([getattr(ranges, name) for name in PARAMETERS], float)
