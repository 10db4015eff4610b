"""What pose and pixel policies share between their inputs and the actor: kinematics, history and joint targets.

In shapes, B is the batch and J the number of joints.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from perception.geometry.chain import Chain
from perception.policy.config import Memory
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task

FINE_ERROR_SCALE = 0.04  # Metres. A second, saturating copy of the error keeps the last centimetres distinct.
_LEAD_SCALE = 0.03  # Metres at which the tool's lead begins to saturate.
_HISTORY_STEPS = {"none": 0, "history": 4, "recurrent": 1}  # Earlier control steps in an observation, by memory.


def register_constants(module: nn.Module, **constants: object) -> None:
    """Makes each array a float32 buffer of the module."""
    for name, value in constants.items():
        module.register_buffer(name, torch.tensor(value, dtype=torch.float32))


def with_validity(values: Tensor, readings: Tensor) -> list[Tensor]:
    """Values (B, n) and a flag (B, 1). All are 0 where any of a sensor's readings (B, m) is NaN."""
    is_valid = readings.isnan().float().sum(dim=1, keepdim=True) == 0
    return [torch.where(is_valid, values, 0.0), is_valid.float()]


class ForwardKinematics(nn.Module):
    """A `Chain` in torch, so that it can be exported."""

    twists: Tensor
    """(joints of the chain, 4, 4) each joint's twist in the base frame, as a matrix."""
    twists_squared: Tensor
    is_prismatic: Tensor
    base_from_end: Tensor
    """(4, 4) the end's pose when every joint is at zero."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        register_constants(
            self,
            twists=chain.twists,
            twists_squared=chain.twists @ chain.twists,
            is_prismatic=chain.slides[:, None, None],
            base_from_end=chain.base_from_end,
        )

    def forward(self, joint_positions: Tensor) -> Tensor:
        """Returns `base_from_end` (B, 4, 4), by the product-of-exponentials formula."""
        pose = self.base_from_end.expand(joint_positions.shape[0], 4, 4)
        if not len(self.twists):
            return pose
        positions = joint_positions[:, : len(self.twists), None, None]
        first_order = torch.where(self.is_prismatic > 0, positions, positions.sin())
        exponentials_minus_identity = first_order * self.twists + (1 - positions.cos()) * self.twists_squared
        for exponential_minus_identity in reversed(exponentials_minus_identity.unbind(dim=1)):
            pose = pose + exponential_minus_identity @ pose
        return pose


class ArmInterface(nn.Module):
    """Builds the actor's observation from the policy's inputs, and turns its action into joint targets.

    A policy's `history` (B, history_size) is all zeros at the start of an episode. It includes the motion history
    (B, any): the last step's joint positions (J), a flag that is 1 if there was a last step, and then
    each earlier step's motion (J) and action (J), newest first. That has no columns in a policy without memory. With
    integrated actions, it ends with the last targets (J) and the same flag, whatever the memory.
    """

    limits: Tensor
    """(J, 2) radians, or metres for a slide."""
    units: Tensor
    """(J,) the travel of each joint that counts as one radian."""
    longest_steps: Tensor
    """(J,) each joint's step for an action of 1."""
    max_lead: Tensor
    """(J,) how far an integrated target may be from its joint."""
    goal_offset: Tensor
    """(3,) from the part's centre to the tool's goal, in the base frame."""
    part_goal: Tensor
    """(3,) where the part's centre is to be brought, in the base frame. It is empty if the task has no such goal."""

    def __init__(self, workcell: Workcell, task: Task, memory: Memory) -> None:
        super().__init__()
        arm = workcell.arm
        self.task = task
        self.memory = memory
        self.sensor_sizes = workcell.sensor_sizes
        scanner = workcell.config.sensors.scanner
        self._max_range = scanner.max_range if scanner else 1.0
        self.num_joints = len(arm.limits)
        self.tool_pose = ForwardKinematics(arm.chain)

        self._integrates = task.actions == "integrated"
        self._memory_size = 0
        if memory != "none":
            self._memory_size = self.num_joints + 1 + 2 * self.num_joints * _HISTORY_STEPS[memory]
        self.history_size = self._memory_size
        if self._integrates:
            self.history_size += self.num_joints + 1
        register_constants(
            self,
            limits=arm.limits,
            units=arm.units,
            longest_steps=task.action_scale(arm),
            max_lead=task.max_lead(arm),
            goal_offset=task.goal_offset(workcell.part),
            part_goal=np.zeros(0) if workcell.goal is None else workcell.goal,
        )

    def observe(self, inputs: Mapping[str, Tensor], history: Tensor) -> Tensor:
        """Returns the actor's observation (B, observation size), before normalization."""
        raise NotImplementedError

    def joint_targets(self, action: Tensor, inputs: Mapping[str, Tensor], history: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the joint targets (B, J) for an action (B, J), and the next history.

        A target is a bounded step from the measured position or the last target, within the joint's limits. The arm
        holds still while the part is unseen.
        """
        raise NotImplementedError

    def estimated_goal(self, inputs: Mapping[str, Tensor], next_history: Tensor) -> tuple[Tensor, Tensor]:
        """Returns where (B, 3) the policy takes the goal to be in the base frame, and whether (B,) it knows."""
        raise NotImplementedError

    def action_for(self, targets: Tensor, joint_positions: Tensor, history: Tensor) -> Tensor:
        """The action (B, J) with which `joint_targets` comes nearest to `targets` (B, J)."""
        start = joint_positions
        if self._integrates:  # The history then ends with the last targets and their flag.
            start = torch.where(history[:, -1:] > 0, history[:, -1 - self.num_joints : -1], joint_positions)
        return ((targets - start) / self.longest_steps).clamp(-1, 1)

    def example_readings(self) -> dict[str, Tensor]:
        return {name: torch.zeros(1, size) for name, size in self.sensor_sizes.items()}

    def _sensor_terms(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The readings of `sensor_sizes`, as terms of the observation."""
        terms = [inputs["imu"]] if "imu" in self.sensor_sizes else []
        if "loads" in self.sensor_sizes:
            # Servos differ in which way they count a load as positive.
            terms += with_validity(inputs["loads"].abs().clamp(max=1), inputs["loads"])
        if "ranges" in self.sensor_sizes:
            ranges = inputs["ranges"]
            closeness = torch.where(ranges > 0, 1 - (ranges / self._max_range).clamp(max=1), 0.0)
            terms += with_validity(closeness, ranges)
        return terms

    def _part_goal_terms(self, tool_position: Tensor, to_part: Tensor) -> list[Tensor]:
        """Where the part's goal is from the tool (B, 3), and from the part, which is `to_part` (B, 3) from the tool."""
        if not len(self.part_goal):
            return []
        from_tool = self.part_goal - tool_position
        from_part = from_tool - to_part
        heading = from_part[:, :2] / (from_part[:, :2].square().sum(dim=1, keepdim=True) + 1e-6).sqrt()
        # Whether the tool is behind the part, and how far to its side, as seen along the part's way to the goal.
        behind = (to_part[:, :2] * heading).sum(dim=1, keepdim=True)
        beside = to_part[:, :1] * heading[:, 1:] - to_part[:, 1:2] * heading[:, :1]
        lengths = torch.cat([from_tool, from_part, behind, beside], dim=1)
        return [from_part, heading, (lengths / FINE_ERROR_SCALE).tanh()]

    def _motion_terms(self, joint_positions: Tensor, motion_history: Tensor) -> list[Tensor]:
        """The motion history as terms of the observation."""
        terms = []
        if self._memory_size:
            terms += [self._last_motion(joint_positions, motion_history), self._earlier_steps(motion_history)]
        if self._integrates:
            last_targets = self._last_targets(joint_positions, motion_history)
            tool_lead = self.tool_pose(last_targets)[:, :3, 3] - self.tool_pose(joint_positions)[:, :3, 3]
            terms += [(last_targets - joint_positions) / self.longest_steps, (tool_lead / _LEAD_SCALE).tanh()]
        return terms

    def _step_joints(self, action: Tensor, joint_positions: Tensor, motion_history: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the joint targets (B, J) for an action (B, J) between -1 and 1, and the next motion history."""
        steps = action * self.longest_steps
        if self._integrates:
            targets = self._last_targets(joint_positions, motion_history) + steps
            targets = _clip(targets, joint_positions - self.max_lead, joint_positions + self.max_lead)
        else:
            targets = joint_positions + steps
        targets = _clip(targets, self.limits[:, 0], self.limits[:, 1])

        has_last_step = torch.ones_like(joint_positions[:, :1])
        columns = []
        if self._memory_size:
            columns += [joint_positions, has_last_step, self._last_motion(joint_positions, motion_history), action]
        if _HISTORY_STEPS[self.memory] > 1:
            all_but_oldest = self._earlier_steps(motion_history)[:, : -2 * self.num_joints]
            columns.append(all_but_oldest)
        if self._integrates:
            columns += [targets, has_last_step]
        return targets, torch.cat(columns, dim=1) if columns else motion_history

    def _last_targets(self, joint_positions: Tensor, motion_history: Tensor) -> Tensor:
        """The targets (B, J) of the last step. At the first step they are the joints' positions."""
        has_last_step = motion_history[:, -1:] > 0
        return torch.where(has_last_step, motion_history[:, self._memory_size : -1], joint_positions)

    def _last_motion(self, joint_positions: Tensor, motion_history: Tensor) -> Tensor:
        """How far each joint (B, J) moved in the last step, in the units of an action. Zero at the first step."""
        last_positions = motion_history[:, : self.num_joints]
        has_last_step = motion_history[:, self.num_joints, None]
        return (joint_positions - last_positions) / self.longest_steps * has_last_step

    def _earlier_steps(self, motion_history: Tensor) -> Tensor:
        return motion_history[:, self.num_joints + 1 : self._memory_size]


def _clip(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(values, low), high)
