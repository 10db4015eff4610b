"""Many copies of a cell, stepped together: the truth, before any sensor."""

import numpy as np
from scipy.spatial.transform import Rotation

from perception.robot.model.workcell import Workcell
from perception.robot.sim import servos
from perception.robot.sim.dynamics import NOMINAL, Dynamics, as_bounds, draw
from perception.robot.sim.physics import Backend, make_physics
from perception.robot.sim.world import World, random_directions
from perception.robot.tasks import Task

_PUSHES_PER_SECOND = 1.0
_FACTORS = {
    "kp": "kp", "kd": "kp", "torque_limit": "strength", "damping": "damping", "armature": "armature",
    "friction": "joint_friction", "load_friction": "joint_friction",
}  # fmt: skip


class Environment:
    def __init__(
        self,
        workcell: Workcell,
        task: Task,
        count: int,
        rng: np.random.Generator,
        backend: Backend = "batch",
        gpu: int = 0,
    ) -> None:
        self.workcell, self.task, self.count, self._rng = workcell, task, count, rng
        self.world = World(workcell, task.control_hz)
        self.physics = make_physics(self.world.model, count, servos.FIELDS + self.world.fields, backend, gpu)
        self.servos = servos.Servos(self.physics, self.world.model, workcell.arm.joint_names)
        self.dynamics = draw(np.tile(as_bounds(NOMINAL), (count, 1, 1)), len(workcell.home), rng)
        self.base_from_part = np.tile(np.eye(4), (count, 1, 1))
        self.commanded = np.zeros((count, len(workcell.home)))
        """The last targets, which late servos have yet to reach."""
        self._sizes = np.ones(count)
        self.reset(np.arange(count), np.array([workcell.place_part(rng)] * count))

    @property
    def joints(self) -> np.ndarray:
        """(N, J), radians or metres."""
        return self.physics.data["qpos"][:, self.servos.positions]

    @property
    def joint_speeds(self) -> np.ndarray:
        return self.physics.data["qvel"][:, self.servos.dofs]

    @property
    def centres(self) -> np.ndarray:
        """(N, 3) of the part."""
        return self.base_from_part[:, :3, :3] @ self.workcell.part.centre + self.base_from_part[:, :3, 3]

    @property
    def spokes(self) -> np.ndarray:
        """(N, C, 3) from the part's centre to its outermost points, in the base frame."""
        return self.workcell.spokes @ (self.base_from_part[:, :3, :3].mT * self._sizes[:, None, None])

    @property
    def clearance(self) -> np.ndarray:
        """(N,) metres between the table and the part."""
        drops = (self.base_from_part[:, 2, :3] @ self.workcell.spokes.T).min(axis=1)
        return self.centres[:, 2] + drops * self._sizes - self.workcell.table

    @property
    def to_goal(self) -> np.ndarray:
        """(N, 3) from the tool to the true goal, metres."""
        return self.centres + self.task.goal_offset(self.workcell.part) - self.base_from_tool[:, :3, 3]

    @property
    def distance(self) -> np.ndarray:
        return np.linalg.norm(self.to_goal, axis=1)

    def _starts(self, count: int) -> np.ndarray:
        """(count, J) near home, and nearer where the tool would start low enough to touch anything."""
        workcell, arm = self.workcell, self.workcell.arm
        offsets = self._rng.uniform(-1, 1, (count, len(workcell.home))) * self.task.start_spread * arm.units
        joints = np.clip(workcell.home + offsets, *arm.limits.T)
        heights = arm.chain.pose(np.vstack([workcell.home, joints]))[:, 2, 3] - workcell.table
        spare = max(heights[0] - workcell.part.diameter * bool(workcell.pieces) - 0.02, 1e-9)
        return workcell.home + (joints - workcell.home) * (spare / np.maximum(heights[0] - heights[1:], spare))[:, None]

    def reset(
        self,
        which: np.ndarray,
        base_from_part: np.ndarray,
        dynamics: Dynamics | None = None,
        starts: np.ndarray | None = None,
    ) -> None:
        """Starts new episodes in the cells `which` (n,), with the part at (n, 4, 4) and the joints at (n, J).

        By default the dynamics stay, and the joints are somewhere near home.
        """
        for name, values in (dynamics or {}).items():
            self.dynamics[name][which] = values
        own, arm = {name: values[which] for name, values in self.dynamics.items()}, self.workcell.arm
        settings = {key: arm.servos[key] * own[factor] for key, factor in _FACTORS.items()}
        settings |= {key: own[key] * arm.units for key in ("deadband", "backlash")}
        settings |= {"delay": arm.servos["delay"] + own["action_delay"], "derating": own["derating"]}
        settings["stiction"] = arm.servos["stiction"]
        starts = self.commanded[which] = self._starts(len(which)) if starts is None else starts
        self.servos.configure(which, settings, starts)
        self.servos.heat[which] = self._rng.random(starts.shape)
        self._sizes[which] = self.world.vary(self.physics.model, which, own, self._rng)
        self.physics.reset(which)
        self.base_from_part[which], qpos = base_from_part, self.physics.data["qpos"]
        qpos[which, : arm.model.nq] = arm.qpos(starts)
        if self.workcell.pieces:
            centres = self.centres[which]
            centres[:, 2] += (centres[:, 2] - self.workcell.table) * (self._sizes[which] - 1)
            turns = Rotation.from_matrix(base_from_part[:, :3, :3], assume_valid=True)
            qpos[which, -7:] = np.hstack([centres, turns.as_quat(scalar_first=True)])
        self._refresh()

    def _refresh(self) -> None:
        self.base_from_tool = self.workcell.arm.chain.pose(self.joints)
        if self.workcell.pieces:
            qpos = self.physics.data["qpos"]
            self.base_from_part[:, :3, :3] = turns = Rotation.from_quat(qpos[:, -4:], scalar_first=True).as_matrix()
            self.base_from_part[:, :3, 3] = qpos[:, -7:-4] - turns @ self.workcell.part.centre

    def step(self, joint_targets: np.ndarray) -> None:
        """One control period towards targets (N, J)."""
        rng, own = self._rng, self.dynamics
        pushed = rng.random((self.count, 1)) < _PUSHES_PER_SECOND / self.task.control_hz
        force = random_directions((self.count,), rng) * (pushed * own["push"] * self.world.weight)
        self.physics.data["xfrc_applied"][:, self.world.hand, :3] = force
        lateness = own["action_jitter"] * rng.uniform(-1, 1, (self.count, 1))
        self.commanded[:] = joint_targets
        self.servos.drive(joint_targets, self.world.substeps, lateness)
        self._refresh()
