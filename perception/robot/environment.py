"""Many arms stepped together on MuJoCo's batched physics."""

import mujoco
import numpy as np
from mujoco.batch import Batch

from perception.errors import require
from perception.geometry.part import Part
from perception.machine import cores
from perception.robot.arm import Arm
from perception.robot.reach import Reach

_ARMS_PER_THREAD = 64


class Environment:
    """Physics and rewards only. What the policy sees of the part is added by whoever drives it."""

    def __init__(self, arm: Arm, task: Reach, part: Part, count: int) -> None:
        self.arm, self.task, self._part = arm, task, part
        self._substeps = round(1 / task.control_hz / arm.model.opt.timestep)
        require(
            np.isclose(self._substeps * arm.model.opt.timestep * task.control_hz, 1),
            f"task.control_hz is {task.control_hz:g}, which does not divide the physics' 100 Hz. Use 10, 20, 25 or 50.",
        )
        self._batch = Batch(arm.model, count, nthread=min(cores(), 1 + count // _ARMS_PER_THREAD))
        self.joints, self.joint_speeds = self._batch.bind("qpos"), self._batch.bind("qvel")
        """(count, J), radians and radians a second. Live views."""
        self._targets, self._sites = self._batch.bind("ctrl"), self._batch.bind("site_xpos")
        self.base_from_part = np.tile(np.eye(4), (count, 1, 1))

    @property
    def to_goal(self) -> np.ndarray:
        """(count, 3) from the tool to the true goal, metres."""
        centres = self.base_from_part[:, :3, :3] @ self._part.centre + self.base_from_part[:, :3, 3]
        return centres + self.task.goal_offset(self._part) - self._sites[:, self.arm.tool_site]

    @property
    def distance(self) -> np.ndarray:
        return np.linalg.norm(self.to_goal, axis=1)

    def reset(self, which: np.ndarray, base_from_part: np.ndarray, rng: np.random.Generator) -> None:
        """Starts new episodes for the arms `which` (n,), with the part at (n, 4, 4)."""
        self._batch.reset(which, stage=mujoco.mjtStage.mjSTAGE_NONE)
        offsets = rng.uniform(-1, 1, (len(which), len(self.arm.home))) * self.task.start_spread
        self.joints[which] = self._targets[which] = np.clip(self.arm.home + offsets, *self.arm.limits.T)
        self.base_from_part[which] = base_from_part
        self._batch.forward(which)

    def step(self, joint_targets: np.ndarray) -> dict[str, np.ndarray]:
        """One control period towards targets (count, J) in radians. Returns the named rewards."""
        self._targets[:] = joint_targets
        self._batch.step(nstep=self._substeps, stage=mujoco.mjtStage.mjSTAGE_POS)
        return self.task.rewards(self.distance, self.joint_speeds)
