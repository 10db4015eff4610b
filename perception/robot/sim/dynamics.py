"""Dynamics randomization: the parameters that differ from one episode to the next, and their ranges.

In array shapes, N is the number of environments, J the number of driven joints and P the number of parameters.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.configs import check_bounds
from perception.robot.config import MAX_DELAY, Range

Dynamics = dict[str, np.ndarray]
"""The sampled value of each parameter by name: (N, J) for a parameter of each joint, and (N, 1) for the others."""

Scope = Literal["joint", "environment", "contact", "imu"]
"""A `joint` parameter is sampled for each joint, and the others once for each environment.

`contact` parameters matter only to tasks that touch the part, and `imu` parameters only where there is an IMU.
"""


class Parameter(NamedTuple):
    """What is known of a randomized parameter besides its configured range."""

    nominal: float
    """Its value without randomization."""
    widest: Range
    """The limits of adaptive randomization, and of the robustness sweep."""
    scope: Scope


def _multiplier(default: Range, widest: Range, scope: Scope = "joint") -> Range:
    """Declares a field of `Ranges` that scales the model's own value, so that its nominal value is 1."""
    return field(default=default, metadata={"parameter": Parameter(1.0, widest, scope)})


def _magnitude(default: float, widest: float, scope: Scope = "environment", least: float = 0.0) -> Range:
    """Declares a field of `Ranges` whose nominal value is 0. `default` and `widest` are upper bounds."""
    return field(default=(least, default), metadata={"parameter": Parameter(0.0, (0.0, widest), scope)})


@dataclass(frozen=True)
class Ranges:
    """The uniform range of each parameter. Checkpoints store bounds in the order of these fields, so keep it.

    Ranges around 1 multiply the model's own value. Each joint, with its link, is sampled independently.
    """

    link_mass: Range = _multiplier((0.85, 1.15), widest=(0.4, 2.0))
    link_inertia: Range = _multiplier((0.8, 1.25), widest=(0.3, 3.0))
    """Applied on top of `link_mass`, which also scales the inertia."""
    link_centre: Range = _magnitude(0.003, widest=0.02, scope="joint")
    """Metres by which the centre of mass moves, in a random direction."""
    part_mass: Range = _multiplier((0.5, 2.0), widest=(0.1, 8.0), scope="contact")
    part_size: Range = _multiplier((0.95, 1.05), widest=(0.8, 1.2), scope="contact")
    contact_friction: Range = _multiplier((0.6, 1.3), widest=(0.15, 2.0), scope="contact")
    kp: Range = _multiplier((0.7, 1.3), widest=(0.1, 2.0))
    """Scales both kp and kd."""
    damping: Range = _multiplier((0.7, 1.4), widest=(0.2, 3.0))
    armature: Range = _multiplier((0.8, 1.25), widest=(0.5, 3.0))
    joint_friction: Range = _multiplier((0.5, 2.0), widest=(0.0, 8.0))
    """Scales both the constant and the load-dependent friction."""
    strength: Range = _multiplier((0.75, 1.1), widest=(0.2, 1.5))
    """Scales the torque limit."""
    derating: Range = _magnitude(0.2, widest=0.7, scope="joint")
    """The fraction of its torque limit that a hot motor loses. Motors start at a random heat, and warm with torque."""
    deadband: Range = _magnitude(0.002, widest=0.02, scope="joint")
    """Radians by which a command must change before the servo follows."""
    backlash: Range = _magnitude(0.005, widest=0.03, scope="joint")
    """Radians of play each way, between the joint's encoder and its link."""
    action_delay: Range = _magnitude(0.14, widest=0.2, least=0.015)
    """Seconds added to the servos' own delay. It may be negative where they have one, as the default then is."""
    action_jitter: Range = _magnitude(0.005, widest=0.05)
    """The most by which that delay varies from step to step, either way, in seconds. The other jitters are alike."""
    joint_delay: Range = _magnitude(0.01, widest=0.1)
    """The age of a joint reading, in seconds."""
    joint_jitter: Range = _magnitude(0.003, widest=0.03)
    joint_noise: Range = _magnitude(0.001, widest=0.02)
    """The standard deviation of a joint reading, in radians."""
    joint_resolution: Range = _magnitude(0.0016, widest=0.02)
    """Radians in one count of a joint's encoder."""
    camera_delay: Range = _magnitude(0.1, widest=0.5)
    """Seconds from a frame's exposure until its pose reaches the policy."""
    camera_jitter: Range = _magnitude(0.03, widest=0.2)
    dropped_frames: Range = _magnitude(0.1, widest=0.7)
    """The probability that a frame is lost."""
    hand_eye_shift: Range = _magnitude(0.003, widest=0.02)
    """The translation error of the hand-eye calibration, in metres."""
    hand_eye_turn: Range = _magnitude(0.005, widest=0.05)
    """The rotation error of the hand-eye calibration, in radians."""
    push: Range = _magnitude(0.2, widest=1.5)
    """A random force on the hand about once a second, as a multiple of the weight of the moving links."""
    imu_noise: Range = _magnitude(0.01, widest=0.1, scope="imu")
    """The standard deviation of the gyroscope in rad/s. The accelerometer's is ten times that, in m/s^2."""
    imu_drift: Range = _magnitude(0.01, widest=0.1, scope="imu")
    """How far the IMU's bias drifts in a second, in the same units."""

    def __post_init__(self) -> None:
        never_negative = [name for name in PARAMETERS if name != "action_delay"]
        check_bounds(self, -MAX_DELAY, 100, *PARAMETERS)
        check_bounds(self, 0, 100, *never_negative)
        check_bounds(self, 0.01, 100, "link_mass", "link_inertia", "part_mass", "kp", "armature", "strength")
        check_bounds(self, 0.01, 100, "contact_friction")
        check_bounds(self, 0, 0.95, "derating", "dropped_frames")
        check_bounds(self, -MAX_DELAY, MAX_DELAY, "action_delay", "joint_delay", "joint_jitter")
        min_size, max_size = PARAMETERS["part_size"].widest
        check_bounds(self, min_size, max_size, "part_size")


PARAMETERS: dict[str, Parameter] = {key.name: key.metadata["parameter"] for key in fields(Ranges)}

NOMINAL = Ranges(**{name: (parameter.nominal, parameter.nominal) for name, parameter in PARAMETERS.items()})
"""Ranges that randomize nothing."""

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
    """`adaptive` starts at `ranges`, and then moves each bound according to the policy's success at that bound."""
    ranges: Ranges = field(default_factory=Ranges)
    trials: int = 20
    """The number of episodes at a bound before it may move."""
    widen_at: float = 0.8
    """The bound moves outwards if at least this fraction of those episodes succeed."""
    narrow_at: float = 0.5
    """The bound moves inwards if at most this fraction succeed."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, 100_000, "trials")
        check_bounds(self, 0, 1, "widen_at", "narrow_at")
        require(self.narrow_at < self.widen_at, f"narrow_at is {self.narrow_at}. It must be below widen_at.")

    @property
    def initial_ranges(self) -> Ranges:
        """The ranges in effect before any adaptation."""
        return NOMINAL if self.mode == "none" else self.ranges

    def centred_on(self, servo_delays: np.ndarray) -> "RandomizationConfig":
        """The default `action_delay` stands for a delay that is unknown. This centres it on known ones (J,)."""
        known_delay = float(np.median(servo_delays))
        if known_delay == 0 or self.ranges.action_delay != Ranges().action_delay:
            return self
        low, high = self.ranges.action_delay
        half_width = (high - low) / 2
        action_delay = (round(-min(half_width, known_delay), 4), round(half_width, 4))
        return replace(self, ranges=replace(self.ranges, action_delay=action_delay))


def active_parameters(grasps: bool, imu: bool) -> list[str]:
    """The names of the parameters that have an effect, given whether the task grasps and whether there is an IMU."""
    scopes = {"joint", "environment"}
    if grasps:
        scopes.add("contact")
    if imu:
        scopes.add("imu")
    return [name for name, parameter in PARAMETERS.items() if parameter.scope in scopes]


def sample_dynamics(bounds: np.ndarray, num_joints: int, rng: np.random.Generator) -> Dynamics:
    """Samples uniformly within each environment's `bounds` (N, P, 2), which are in the order of PARAMETERS."""
    num_envs, num_parameters, _ = bounds.shape
    low = bounds[..., :1]
    high = bounds[..., 1:]
    values = low + (high - low) * rng.random((num_envs, num_parameters, num_joints))
    dynamics = {}
    for index, (name, parameter) in enumerate(PARAMETERS.items()):
        num_values = num_joints if parameter.scope == "joint" else 1
        dynamics[name] = values[:, index, :num_values]
    return dynamics


def as_bounds(ranges: Ranges) -> np.ndarray:
    """The low and high bounds (P, 2), in the order of PARAMETERS."""
    return np.array([getattr(ranges, name) for name in PARAMETERS], float)
