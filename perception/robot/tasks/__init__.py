"""A task is one file here, named after it, with one subclass of `Task`."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from perception.errors import require
from perception.formats.configs import check_bounds
from perception.geometry.part import Part

if TYPE_CHECKING:
    from torch import Tensor

    from perception.robot.envs.environment import Environment
    from perception.robot.model.arm import Arm

TASKS = tuple(module.name for module in pkgutil.iter_modules(__path__))
_GAIN = 0.45  # Of the remaining way in each step. More would ring when commands are late.
_DAMPING = 0.02  # Metres, of the inverse kinematics.
_TURN_WEIGHT = 0.05  # Metres that a radian is worth.


@dataclass(frozen=True)
class Task:
    name: str = "reach"
    seconds: float = 2.4
    control_hz: float = 20.0
    camera_hz: float = 1.25
    max_joint_speed: float = 2.5
    """Radians a second by which a target may lead its joint."""
    start_spread: float = 0.25
    """Radians from home within which each joint starts."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "start_spread")
        check_bounds(self, 0.1, 100, "seconds", "max_joint_speed")
        check_bounds(self, 10, 100, "control_hz")
        check_bounds(self, 0.25, self.control_hz, "camera_hz")

    @classmethod
    def variant(cls, values: Mapping[str, Any]) -> type["Task"]:
        name = values.get("name", cls.name)
        require(name in TASKS, f"task.name is {name!r}. Choose among {', '.join(TASKS)}.")
        module = importlib.import_module(f"{__name__}.{name}")
        return next(kind for kind in Task.__subclasses__() if kind.__module__ == module.__name__)

    @property
    def steps(self) -> int:
        return round(self.seconds * self.control_hz)

    @property
    def steps_per_frame(self) -> int:
        return round(self.control_hz / self.camera_hz)

    def longest_steps(self, arm: "Arm") -> np.ndarray:
        """(J,) by which an action of 1 leads each joint."""
        return self.max_joint_speed / self.control_hz * arm.units

    @property
    def grasps(self) -> bool:
        """Whether the policy has the gripper, and the part can be touched."""
        return False

    @staticmethod
    def training() -> dict[str, Any]:
        """The keys of a policy's config whose defaults differ for this task."""
        return {}

    @property
    def aim(self) -> str:
        """What success is, as a phrase."""
        raise NotImplementedError

    def goal_offset(self, part: Part) -> np.ndarray:
        """(3,) from the part's centre to the tool's goal, in the base frame."""
        return np.zeros(3)

    def tool_heights(self, part: Part) -> list[tuple[float, bool]]:
        """Above the table, which the tool must reach all over the region, and whether it must point down there."""
        raise NotImplementedError

    def features(self, base_from_tool: "Tensor", error: "Tensor", spokes: "Tensor") -> list["Tensor"]:
        """More for the actor to see, (B, any) each, from the way to the goal (B, 3) and the part's spokes (B, C, 3)."""
        return []

    def privileged_observations(self, environment: "Environment") -> list[np.ndarray]:
        """More for the critic to see, (N, any) each."""
        return []

    def rewards(self, environment: "Environment") -> dict[str, np.ndarray]:
        """Named terms (N,)."""
        raise NotImplementedError

    def miss(self, environment: "Environment") -> np.ndarray:
        """(N,) metres from the goal."""
        raise NotImplementedError

    def succeeded(self, environment: "Environment") -> np.ndarray:
        """(N,) bool, if the episodes were to end now."""
        raise NotImplementedError

    def expert_actions(self, environment: "Environment", foresees: bool = False) -> np.ndarray:
        """Actions (N, J) in -1 to 1 that do the task, from the truth. `foresees` is for `steer`."""
        raise NotImplementedError

    def steer(
        self, environment: "Environment", shift: np.ndarray, turn: np.ndarray | None, foresees: bool
    ) -> np.ndarray:
        """Actions for the arm's joints that move the tool towards `shift` (N, 3) and the rotation vector `turn`.

        One that `foresees` steers from where its last command will leave the arm, as a Smith predictor does, and so
        does not ring however late the commands are. Only an actor with memory can imitate that.
        """
        arm, servos = environment.workcell.arm, environment.servos
        count = len(arm.chain.axes)
        weights = np.repeat([1, 0 if turn is None else _TURN_WEIGHT], 3)
        jacobian = arm.chain.jacobian(environment.joints) * weights[:, None] * arm.units[:count]
        sag = (servos.loads() / servos.settings["kp"])[:, :count]
        underway = ((environment.commanded - environment.joints - servos.slack)[:, :count] - sag) * foresees
        wanted = np.hstack([shift, shift if turn is None else turn]) * weights
        wanted -= (jacobian @ (underway / arm.units[:count])[..., None])[..., 0]
        normal = jacobian.mT @ jacobian + _DAMPING**2 * np.eye(count)
        longest = self.longest_steps(arm)[:count]
        actions = _GAIN * np.linalg.solve(normal, jacobian.mT @ wanted[..., None])[..., 0] * arm.units[:count] / longest
        actions += underway / longest
        actions /= np.abs(actions).max(axis=1, keepdims=True).clip(1)
        return (actions + sag / longest).clip(-1, 1)
