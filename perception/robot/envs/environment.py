"""Many copies of a workcell that are stepped together. This is the true state, before any sensor.

In array shapes, N is the number of environments and J the number of driven joints. Positions are in metres in the base
frame, and joint positions are in radians, or metres for a slide.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from perception.robot.model.servo_file import ServoSettings
from perception.robot.model.workcell import Workcell
from perception.robot.sim import servos
from perception.robot.sim.dynamics import NOMINAL, SERVO_MULTIPLIERS, Dynamics, as_bounds, sample_dynamics
from perception.robot.sim.physics import Backend, PhysicsFactory, make_physics
from perception.robot.sim.world import World, random_directions
from perception.robot.tasks import Task, hooks

_PUSHES_PER_SECOND = 1.0
_START_CLEARANCE = 0.02  # Metres by which the tool starts above anything that it could touch.

# The part's free joint is the last in `qpos`.
_PART_POSITION = slice(-7, -4)
_PART_QUATERNION = slice(-4, None)
_PART_VELOCITY = slice(-6, -3)  # In `qvel`.


class Environment:
    """The physics of `num_envs` workcells. They begin with nominal dynamics, and all with the same pose of the part."""

    base_from_tool: np.ndarray
    """(N, 4, 4)"""

    def __init__(
        self,
        workcell: Workcell,
        task: Task,
        num_envs: int,
        rng: np.random.Generator,
        backend: Backend | PhysicsFactory = "batch",
        gpu: int = 0,
    ) -> None:
        self.workcell = workcell
        self.task = task
        self.num_envs = num_envs
        self._rng = rng
        num_joints = len(workcell.home)

        self.world = World(workcell, task.control_hz)
        model_fields = servos.FIELDS + self.world.randomized_fields
        self.physics = make_physics(self.world.model, num_envs, model_fields, backend, gpu)
        self.servos = servos.Servos(self.physics, self.world.model, workcell.arm.joint_names)

        nominal_bounds = np.tile(as_bounds(NOMINAL), (num_envs, 1, 1))
        self.dynamics = sample_dynamics(nominal_bounds, num_joints, rng)
        """The randomized parameters of each environment's present episode."""
        self.base_from_part = np.tile(np.eye(4), (num_envs, 1, 1))
        self.base_from_objects = np.tile(workcell.base_from_objects, (num_envs, 1, 1, 1))
        """(N, K, 4, 4) of the workcell's objects."""
        self.last_targets = np.zeros((num_envs, num_joints))
        """(N, J) the joint targets of the last step, which delayed servos have yet to reach."""
        self.part_scales = np.ones(num_envs)
        """(N,) the part's randomized size over its mesh's."""

        base_from_part = workcell.place_part(rng)
        self.reset(np.arange(num_envs), np.tile(base_from_part, (num_envs, 1, 1)))

    @property
    def joints(self) -> np.ndarray:
        """The joint positions (N, J)."""
        return self.physics.data["qpos"][:, self.servos.positions]

    @property
    def joint_speeds(self) -> np.ndarray:
        """The joint velocities (N, J), per second."""
        return self.physics.data["qvel"][:, self.servos.dofs]

    @property
    def part_centres(self) -> np.ndarray:
        """The position (N, 3) of the part's centre."""
        return self.base_from_part[:, :3, :3] @ self.workcell.part.centre + self.base_from_part[:, :3, 3]

    @property
    def part_velocities(self) -> np.ndarray:
        """The velocity (N, 3) of the part's centre."""
        if not self.workcell.simulates_part:
            return np.zeros((self.num_envs, 3))
        return self.physics.data["qvel"][:, _PART_VELOCITY].copy()

    @property
    def part_hull_points(self) -> np.ndarray:
        """Vectors (N, C, 3) from the part's centre to its outermost points, at its randomized size."""
        scaled_rotations = self.base_from_part[:, :3, :3].mT * self.part_scales[:, None, None]
        return self.workcell.hull_points @ scaled_rotations

    @property
    def part_clearance(self) -> np.ndarray:
        """The height (N,) of the part's lowest point above the table."""
        heights_above_centre = self.base_from_part[:, 2, :3] @ self.workcell.hull_points.T
        lowest = self.part_centres[:, 2] + heights_above_centre.min(axis=1) * self.part_scales
        return lowest - self.workcell.table_height

    @property
    def to_goal(self) -> np.ndarray:
        """The vector (N, 3) from the tool to the true goal."""
        goals = self.part_centres + self.task.goal_offset(self.workcell.part)
        return goals - self.base_from_tool[:, :3, 3]

    @property
    def distance(self) -> np.ndarray:
        """The distance (N,) from the tool to the true goal."""
        return np.linalg.norm(self.to_goal, axis=1)

    def rewards(self) -> dict[str, np.ndarray]:
        """The task's weighted reward terms (N,) by name. The reward is their sum."""
        return hooks.weighted_rewards(self)

    def succeeded(self) -> np.ndarray:
        """Whether (N,) each episode would be a success if it ended at this step."""
        return hooks.successes(self)

    def miss(self) -> np.ndarray:
        """How far (N,) each episode is from success, in metres."""
        return hooks.distances(self)

    def expert_actions(self, compensate_delay: bool = False) -> np.ndarray:
        """The scripted expert's actions (N, J), between -1 and 1. `steering.steer_tool` explains the argument."""
        return hooks.expert_actions(self, compensate_delay)

    def reset(
        self,
        env_ids: np.ndarray,
        base_from_part: np.ndarray,
        dynamics: Dynamics | None = None,
        starts: np.ndarray | None = None,
    ) -> None:
        """Starts new episodes in some of the environments.

        Args:
            env_ids: (n,) indices.
            base_from_part: (n, 4, 4) the part's pose in each.
            dynamics: Their new parameters. By default they keep those that they have.
            starts: (n, J) their joint positions. By default these are random, near the home pose.
        """
        arm = self.workcell.arm
        if dynamics is not None:
            for name, values in dynamics.items():
                self.dynamics[name][env_ids] = values
        episode_dynamics = {name: values[env_ids] for name, values in self.dynamics.items()}
        if starts is None:
            starts = self._sample_starts(len(env_ids))
        self.last_targets[env_ids] = starts

        self.servos.configure(env_ids, self._servo_settings(episode_dynamics), starts)
        self.servos.heat[env_ids] = self._rng.random(starts.shape)
        self.part_scales[env_ids] = self.world.randomize(self.physics.model, env_ids, episode_dynamics, self._rng)
        self.physics.reset(env_ids)

        self.base_from_part[env_ids] = base_from_part
        self.physics.data["qpos"][env_ids, : arm.model.nq] = arm.qpos(starts)
        if self.workcell.simulates_part:
            self._write_part_pose(env_ids, base_from_part)
        self.base_from_objects[env_ids] = self.workcell.sample_object_poses(len(env_ids), self._rng)
        self.world.write_object_positions(self.physics.data, env_ids, self.base_from_objects[env_ids, :, :3, 3])
        self._update_poses()

    def targets_for(self, actions: np.ndarray) -> np.ndarray:
        """The joint targets (N, J) for actions (N, J) between -1 and 1, from the true joint positions."""
        arm = self.workcell.arm
        steps = actions * self.task.action_scale(arm)
        if self.task.actions == "relative":
            return arm.clip_to_limits(self.joints + steps)
        max_lead = self.task.max_lead(arm)
        targets = (self.last_targets + steps).clip(self.joints - max_lead, self.joints + max_lead)
        return arm.clip_to_limits(targets)

    def step(self, joint_targets: np.ndarray) -> None:
        """Advances all environments by one control period, towards the `joint_targets` (N, J)."""
        self._apply_random_pushes()
        extra_delay = self.dynamics["action_jitter"] * self._rng.uniform(-1, 1, (self.num_envs, 1))
        self.last_targets[:] = joint_targets
        self.servos.drive(joint_targets, self.world.substeps, extra_delay)
        self._update_poses()

    def _sample_starts(self, count: int) -> np.ndarray:
        """Joint positions (count, J) near home. Those that leave the tool low enough to touch anything move nearer."""
        workcell = self.workcell
        arm = workcell.arm
        offsets = self._rng.uniform(-1, 1, (count, len(workcell.home))) * self.task.start_spread * arm.units
        joints = arm.clip_to_limits(workcell.home + offsets)

        tool_heights = arm.chain.pose(np.vstack([workcell.home, joints]))[:, 2, 3] - workcell.table_height
        home_height = tool_heights[0]
        drops = home_height - tool_heights[1:]
        part_height = workcell.part.diameter if workcell.simulates_part else 0.0
        obstacle_height = max([part_height, *(added.height for added in workcell.objects)])
        max_drop = max(home_height - obstacle_height - _START_CLEARANCE, 1e-9)
        shrinkage = max_drop / np.maximum(drops, max_drop)
        return workcell.home + (joints - workcell.home) * shrinkage[:, None]

    def _servo_settings(self, dynamics: Dynamics) -> ServoSettings:
        """The arm's nominal servo settings, with the randomized `dynamics` of n episodes applied."""
        arm = self.workcell.arm
        settings = {key: arm.servos[key] * dynamics[parameter] for key, parameter in SERVO_MULTIPLIERS.items()}
        settings["deadband"] = dynamics["deadband"] * arm.units
        settings["backlash"] = dynamics["backlash"] * arm.units
        settings["delay"] = arm.servos["delay"] + dynamics["action_delay"]
        settings["derating"] = dynamics["derating"]
        settings["stiction"] = arm.servos["stiction"]
        return settings

    def _write_part_pose(self, env_ids: np.ndarray, base_from_part: np.ndarray) -> None:
        """Puts the simulated part at `base_from_part` (n, 4, 4), which `self.base_from_part` must already hold."""
        centres = self.part_centres[env_ids]
        # The part is scaled about its centre, which must move up or down for it to stay on the table.
        centres[:, 2] += (centres[:, 2] - self.workcell.table_height) * (self.part_scales[env_ids] - 1)
        rotations = Rotation.from_matrix(base_from_part[:, :3, :3], assume_valid=True)
        qpos = self.physics.data["qpos"]
        qpos[env_ids, _PART_POSITION] = centres
        qpos[env_ids, _PART_QUATERNION] = rotations.as_quat(scalar_first=True)

    def _update_poses(self) -> None:
        """Brings `base_from_tool`, `base_from_objects` and `base_from_part` up to date with the physics."""
        self.base_from_tool = self.workcell.arm.chain.pose(self.joints)
        self.world.read_free_objects(self.physics.data, self.base_from_objects)
        if self.workcell.simulates_part:
            qpos = self.physics.data["qpos"]
            rotations = Rotation.from_quat(qpos[:, _PART_QUATERNION], scalar_first=True).as_matrix()
            self.base_from_part[:, :3, :3] = rotations
            self.base_from_part[:, :3, 3] = qpos[:, _PART_POSITION] - rotations @ self.workcell.part.centre

    def _apply_random_pushes(self) -> None:
        """Sets the external force on the hand for the coming control period. In most environments it is zero."""
        push_prob = _PUSHES_PER_SECOND / self.task.control_hz
        is_pushed = self._rng.random((self.num_envs, 1)) < push_prob
        directions = random_directions((self.num_envs,), self._rng)
        newtons = is_pushed * self.dynamics["push"] * self.world.arm_weight
        self.physics.data["xfrc_applied"][:, self.world.hand_body, :3] = directions * newtons
