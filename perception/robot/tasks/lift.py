"""Take the part between the jaws from above, and hold it clear of the table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from perception.formats.configs import check_bounds
from perception.geometry.part import Part
from perception.robot.tasks import Task

if TYPE_CHECKING:
    from torch import Tensor

    from perception.robot.envs.environment import Environment

_TURNS = np.radians(np.arange(-87, 90, 3))  # Of the hand about the vertical, among which the script chooses.
_SHOWN_TURNS = np.radians(np.arange(-75, 100, 15))  # At which the actor is shown the part's width.
_TIP_HEIGHT, _HOVER, _OVERSHOOT, _STRIDE, _AIRBORNE = 0.006, 0.012, 0.025, 0.05, 0.004  # Metres.


@dataclass(frozen=True)
class Lift(Task):
    name: str = "lift"
    seconds: float = 4.0
    start_spread: float = 0.15
    height: float = 0.05
    """An episode succeeds if it ends with the part in the jaws and all of it this far above the table, metres."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 0.005, 1, "height")

    @property
    def grasps(self) -> bool:
        return True

    @staticmethod
    def training() -> dict[str, Any]:
        return {
            "iterations": 300,
            "perception_noise_frames": 90,
            "memory": "history",
            "workcell": {"uses_table": True},
            "randomization": {"mode": "adaptive"},
            "distil": {"teacher": "script"},
            "ppo": {"gamma": 0.97, "entropy": 0.0},
        }

    @property
    def aim(self) -> str:
        return f"holds the part {self.height * 100:g} cm up"

    def tool_heights(self, part: Part) -> list[tuple[float, bool]]:
        return [(_TIP_HEIGHT, True), (part.diameter + _HOVER, True), (part.diameter + self.height, False)]

    def features(self, base_from_tool: "Tensor", error: "Tensor", spokes: "Tensor") -> list["Tensor"]:
        """Widths, unlike a rotation, are the same in each of a symmetric part's poses."""
        axes = base_from_tool[:, :3, :3]
        turns = spokes.new_tensor(np.stack([np.cos(_SHOWN_TURNS), np.sin(_SHOWN_TURNS), 0 * _SHOWN_TURNS]).tolist())
        along, heights = spokes @ axes @ turns, spokes[..., 2]
        widths = along.amax(dim=1) - along.amin(dim=1)
        narrowest, across_jaws = widths.amin(dim=1, keepdim=True), spokes @ axes[..., :1]
        return [
            axes[..., 0],
            axes[..., 2],
            ((error[:, None] @ axes)[:, 0] / 0.015).tanh(),
            widths / (narrowest + 1e-4),
            20 * narrowest,
            20 * (across_jaws.amax(dim=1) + across_jaws.amin(dim=1)),
            20 * heights.amax(dim=1, keepdim=True),
        ]

    def _grip(self, environment: "Environment") -> tuple[np.ndarray, np.ndarray]:
        """(N,) each: whether the part is between the jaws, and whether they are pressing on it."""
        arm, jaws, tool = environment.workcell.arm, environment.workcell.arm.jaws, environment.base_from_tool
        assert jaws
        centre = ((environment.centres - tool[:, :3, 3])[:, None] @ tool[:, :3, :3])[:, 0]
        spokes = environment.spokes @ tool[:, :3, :3]
        reach, opening = np.abs(spokes).max(axis=1), jaws.along(environment.workcell.home[-1:], jaws.gaps)
        between = (np.abs(centre[:, 0]) < 0.4 * opening) & (np.abs(centre[:, 1]) < 0.8 * reach[:, 1])
        between &= (centre[:, 2] < 0.5 * reach[:, 2]) & (centre[:, 2] > -jaws.length)
        longest, closing = self.longest_steps(arm)[-1], np.sign(jaws.positions[0] - jaws.positions[-1])
        firm = 0.15 * min(arm.servos["kp"][-1] * longest, arm.servos["torque_limit"][-1])
        pressing = environment.physics.data["actuator_force"][:, -1] * closing > firm
        still = np.abs(environment.joint_speeds[:, -1]) < 0.15 * longest * self.control_hz
        gap = jaws.along(environment.joints[:, -1], jaws.gaps)
        # A stiff servo also pushes hard to start a free jaw moving.
        snug = gap < np.minimum(np.ptp(spokes[..., 0], axis=1) + 0.006, opening - 0.003)
        return between, between & pressing & still & snug & (gap > jaws.gaps[0].clip(0) + 0.001)

    def privileged_observations(self, environment: "Environment") -> list[np.ndarray]:
        return [np.stack([*self._grip(environment), environment.clearance / self.height], axis=1)]

    def rewards(self, environment: "Environment") -> dict[str, np.ndarray]:
        (between, held), distance = self._grip(environment), environment.distance
        risen = (environment.clearance / self.height).clip(0)
        speeds = environment.joint_speeds / environment.workcell.arm.units
        return {
            "near": 0.05 * (1 - np.tanh(distance / 0.05)),
            "held": 0.05 * held,
            "rising": 0.1 * between * np.minimum(risen, 1.3) - 0.05 * (risen - 2.5).clip(0),
            "lifted": 0.1 * (between & (risen >= 1)),
            "calm": -0.001 * np.square(speeds).sum(axis=1),
        }

    def miss(self, environment: "Environment") -> np.ndarray:
        return (self.height - environment.clearance).clip(0)

    def succeeded(self, environment: "Environment") -> np.ndarray:
        return (environment.clearance >= self.height) & (environment.distance < environment.workcell.part.diameter)

    def expert_actions(self, environment: "Environment", foresees: bool = False) -> np.ndarray:
        """Hover, turn to the narrow side, descend, close and rise. With no state, it can take over anywhere."""
        workcell, tool, spokes = environment.workcell, environment.base_from_tool, environment.spokes
        jaws = workcell.arm.jaws
        assert jaws
        angles = np.arctan2(tool[:, 1, 0], tool[:, 0, 0])[:, None] + _TURNS
        widths = np.ptp(spokes[..., :2] @ np.stack([np.cos(angles), np.sin(angles)], axis=1), axis=1)
        yaw = _TURNS[(widths / widths.min(axis=1, keepdims=True) + 0.15 * np.abs(_TURNS)).argmin(axis=1)]
        turn = np.cross(tool[:, :3, 2], (0, 0, -1)) + yaw[:, None] * (0, 0, 1)
        shift, (between, held) = environment.to_goal, self._grip(environment)
        along = (spokes @ tool[:, :3, :1])[..., 0]
        shift += tool[:, :3, 0] * (along.min(axis=1) + along.max(axis=1))[:, None] / 2  # As far from either jaw.
        held |= between & (environment.clearance > _AIRBORNE)
        bottom, top = (environment.centres[:, 2] + end(spokes[..., 2], axis=1) for end in (np.min, np.max))
        low = np.maximum(bottom + np.maximum(_TIP_HEIGHT, 0.2 * (top - bottom)), top - 0.7 * jaws.length)
        astray = np.linalg.norm(shift[:, :2], axis=1) + 0.02 * np.abs(yaw)
        hover = ((astray - 0.006) / 0.012).clip(0, 1) * (top + _HOVER - low) + 0.3 * (astray - 0.018).clip(0, 0.1)
        gap, opening = jaws.along(environment.joints[:, -1], jaws.gaps), jaws.along(workcell.home[-1:], jaws.gaps)
        closing = held | (between & ((tool[:, 2, 3] < low + 0.008) | (gap < opening - 0.008)))
        shift[:, 2] = np.where(closing, low, low + hover) - tool[:, 2, 3]
        shift[closing, :2] = turn[closing] = 0
        shift[held, 2] = self.height + _OVERSHOOT - environment.clearance[held]
        shift /= (np.linalg.norm(shift, axis=1, keepdims=True) / _STRIDE).clip(1)
        grip = 0.6 * (workcell.home[-1] - environment.joints[:, -1]) / self.longest_steps(workcell.arm)[-1]
        grip = np.where(closing, np.sign(jaws.positions[0] - jaws.positions[-1]), grip).clip(-1, 1)
        return np.column_stack([self.steer(environment, shift, turn, foresees), grip])
